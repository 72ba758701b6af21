//! What the tests against real etcd share: a blocking client, seeded writes, and everything that a
//! member serves as one comparable value. Internal to retcd.
//!
//! ```no_run
//! use retcd_interop::{Client, Served, start, write_randomly};
//! use retcd_testkit::{Member, peer, program};
//!
//! let mut member = Member::new();
//! start(&mut member, &peer("3.6", "etcd"), "3.6", &[]);
//! write_randomly(&Client::of(&member), &mut fastrand::Rng::with_seed(1), 100);
//! let before = Served::by(&member);
//! member.kill();
//! start(&mut member, &program("retcd"), "3.6", &[]);
//! Served::by(&member).assert_same(&before, "after the hand-over");
//! ```

pub mod bbolt;
pub mod cluster;

mod apiserver;
mod client;
mod controllers;
mod kubeadm;
mod process;
mod served;
mod stall;
mod verbatim;
mod writes;

use std::path::Path;
use std::process::Command;

use retcd_testkit::{Member, http_get, wait_until};

pub use apiserver::ApiServer;
pub use client::{Client, Connection};
pub use controllers::Controllers;
pub use kubeadm::{Kubeadm, NODE_ADDRESS};
pub use process::Process;
pub use served::Served;
pub use stall::Stall;
pub use verbatim::Verbatim;
pub use writes::write_randomly;

/// Starts a server, and waits until it says that the cluster is at `version`.
#[track_caller]
pub fn start(member: &mut Member, program: &Path, version: &str, flags: &[&str]) {
    // A lone etcd waits out an election timeout at each start.
    member.start(program, &[&["--heartbeat-interval=20", "--election-timeout=200"], flags].concat());
    let expected = format!("\"etcdcluster\":\"{version}.0\"");
    wait_until(&format!("/version has {expected}"), || {
        http_get(member.client_address(), "/version").ok().filter(|(_, body)| body.contains(&expected))
    });
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{out}{err}", output.status);
    out
}
