//! `retcd-bolt` beside Go's bbolt. It needs Go, and `tests/peers/install`.
//!
//! `cargo test -p retcd-interop --test bbolt` has both run the same scripts on each other's files, and
//! `retcd-bench bolt` times them.
//!
//! ```
//! use retcd_interop::bbolt::{Library, Settings};
//!
//! let dir = tempfile::tempdir().unwrap();
//! let path = dir.path().join("db");
//! let settings = Settings { page_size: 4096, store_freelist: true };
//! Library::Rust.run(&path, settings, "put a 6b 76\ncommit\n");
//! assert_eq!(Library::Go.run(&path, settings, "get a 6b \n"), ["76"]);
//! ```

mod script;
mod timing;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub use timing::WORKLOADS;

#[derive(Clone, Copy, Debug)]
pub enum Library {
    Go,
    Rust,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub page_size: u32,
    pub store_freelist: bool,
}

impl Library {
    /// Opens or creates a database, runs a script on it, and returns the answer to each line.
    pub fn run(self, path: &Path, settings: Settings, script: &str) -> Vec<String> {
        match self {
            Library::Rust => script::run(path, settings, script).unwrap(),
            Library::Go => {
                let script_path = path.with_extension("script");
                fs::write(&script_path, script).unwrap();
                let mut command = go_driver();
                command.arg("run").arg(path);
                command.args([settings.page_size.to_string(), settings.store_freelist.to_string()]);
                output_lines(command.stdin(fs::File::open(script_path).unwrap()))
            }
        }
    }
}

/// The program in `tests/interop/bbolt`, built on first use.
pub fn go_driver() -> Command {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    Command::new(PROGRAM.get_or_init(|| {
        let program = retcd_testkit::project_root().join("target/bbolt-driver/driver");
        let module = Path::new(env!("CARGO_MANIFEST_DIR")).join("bbolt");
        output_lines(
            Command::new("go").args(["build", "-buildvcs=false", "-o"]).arg(&program).current_dir(module),
        );
        program
    }))
}

/// Runs a program that must succeed.
pub fn output_lines(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed:\n{stdout:.2000}{stderr}");
    stdout.lines().map(str::to_owned).collect()
}
