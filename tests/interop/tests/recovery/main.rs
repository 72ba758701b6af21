//! Shows that retcdutl's `check`, `repair`, `edit` and `clone` work on data dirs of real etcd, and that real
//! etcd starts on what they write.

mod checksums;
mod damage;
mod drills;
mod matrix;
mod rewrites;
mod specimen;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use retcd_testkit::{command, program};
use serde_json::Value;

/// What `retcdutl -w json` did.
#[derive(Debug)]
struct Ran {
    code: i32,
    json: Value,
    remarks: String,
}

/// Runs `retcdutl -wjson NAME PATH WORDS... PATHS...`.
fn utl(name: &str, path: &Path, words: &str, paths: &[&Path]) -> Ran {
    let args = words.split_whitespace().map(OsStr::new).chain(paths.iter().map(|path| path.as_os_str()));
    let output = command(&program("retcdutl")).args(["-wjson", name]).arg(path).args(args).output().unwrap();
    let json = serde_json::from_slice(&output.stdout);
    let remarks = String::from_utf8(output.stderr).unwrap();
    Ran { code: output.status.code().unwrap(), json: json.unwrap_or_default(), remarks }
}

impl Ran {
    #[track_caller]
    fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    fn codes(&self, list: &str) -> Vec<&str> {
        self.json[list].as_array().unwrap().iter().map(|item| item["code"].as_str().unwrap()).collect()
    }

    /// Runs the commands that it printed, as an operator would.
    #[track_caller]
    fn swap_in(&self) {
        let commands = self.json["commands"].as_array().unwrap();
        assert!(!commands.is_empty(), "{self:#?}");
        for line in commands {
            assert!(Command::new("sh").args(["-c", line.as_str().unwrap()]).status().unwrap().success());
        }
    }
}

fn copy_dir(from: &Path, to: &Path) {
    assert!(Command::new("cp").args(["-a", "--sparse=always"]).args([from, to]).status().unwrap().success());
}
