//! Finds or builds retcd's programs, and runs them without the settings in the caller's environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Profile {
    Dev,
    Release,
}

/// Builds `retcd`, `retcdctl` or `retcdutl`, once per process, for a test outside its package.
pub fn program(name: &str) -> PathBuf {
    program_in(Profile::Dev, name)
}

/// With `RETCD_PROGRAMS=dir`, the program is taken from there and nothing is built.
pub fn program_in(profile: Profile, name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<(Profile, String), PathBuf>> = Mutex::new(BTreeMap::new());
    if let Some(dir) = std::env::var_os("RETCD_PROGRAMS") {
        return crate::project_root().join(dir).join(name);
    }
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    built.entry((profile, name.into())).or_insert_with(|| build(profile, name)).clone()
}

/// A command that inherits none of the variables by which etcd's programs or ours are configured.
pub fn command(program: &Path) -> Command {
    let mut command = without_variables(program, &["ETCD_", "ETCDCTL_", "RETCD_"]);
    command.stdin(Stdio::null());
    command
}

fn build(profile: Profile, name: &str) -> PathBuf {
    // Build scripts that watch the variables which cargo set for this test would run again.
    let mut cargo = without_variables(env!("CARGO").as_ref(), &["CARGO_PKG_", "CARGO_MANIFEST_"]);
    cargo.current_dir(crate::project_root()).stderr(Stdio::inherit());
    cargo.args(["build", "--message-format=json-render-diagnostics", "--bin", name]);
    cargo.args(["--package", if name == "retcd" { "retcd-server" } else { "retcd-tools" }]);
    if profile == Profile::Release {
        cargo.arg("--release");
    }
    let output = cargo.output().expect("cargo runs");
    assert!(output.status.success(), "cargo could not build {name}");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let mut executables = messages.filter_map(|message| Some(message.ok()?["executable"].as_str()?.into()));
    executables.next().expect("cargo names the program that it built")
}

fn without_variables(program: &Path, prefixes: &[&str]) -> Command {
    let mut command = Command::new(program);
    for (variable, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| variable.to_string_lossy().starts_with(prefix)) {
            command.env_remove(variable);
        }
    }
    command
}
