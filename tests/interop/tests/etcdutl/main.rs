//! Compares `retcdutl` with the programs that it replaces: `etcdutl` and `bbolt`.

mod bbolt;
mod etcdutl;

use std::ffi::OsStr;
use std::path::Path;

use retcd_testkit::command;

/// The exit code and standard output.
fn run(tool: &Path, words: &str, paths: &[&Path]) -> (Option<i32>, String) {
    let args = words.split_whitespace().map(OsStr::new).chain(paths.iter().map(|path| path.as_os_str()));
    let output = command(tool).args(args).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn succeed(tool: &Path, words: &str, paths: &[&Path]) -> String {
    let (code, out) = run(tool, words, paths);
    assert_eq!(code, Some(0), "{} {words}", tool.display());
    out
}
