//! Scripted scenarios with recorded output. Each script in `scripts/` shows one behaviour of the core, with the
//! commands above each rule and what came of them below it. `commands.rs` lists the commands.
//!
//! `UPDATE_GOLDENFILES=1` records the output anew. Review a changed recording as you would review code.

mod calls;
mod cluster;
mod commands;
mod describe;
mod healing;

use std::path::Path;

use self::commands::ScriptRunner;

#[test]
fn store() {
    run_scripts("store");
}

#[test]
fn watches() {
    run_scripts("watches");
}

#[test]
fn leases() {
    run_scripts("leases");
}

#[test]
fn recovery() {
    run_scripts("recovery");
}

#[test]
fn raft() {
    run_scripts("raft");
}

#[test]
fn healing() {
    run_scripts("healing");
}

fn run_scripts(topic: &str) {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scenarios/scripts").join(topic);
    let scripts: Vec<_> = dir.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!scripts.is_empty(), "{} has no script", dir.display());
    for script in scripts {
        println!("{}", script.display());
        goldenscript::run(&mut ScriptRunner::default(), script).unwrap();
    }
}
