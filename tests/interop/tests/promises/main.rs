//! What each release has offered and stored must still be there. `RETCD_BLESS=1` records the current version.

mod surface;

use std::fs;
use std::path::PathBuf;

use retcd_interop::{Client, output_of, start, write_randomly};
use retcd_testkit::{Fixture, Member, command, program, project_root};
use serde_json::Value;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Each with the part of its answer that is the data.
const QUESTIONS: [(&str, &str, &str); 5] = [
    ("range", "get --from-key \"\"", "/kvs"),
    ("hashkv", "endpoint hashkv", "/0/HashKV/hash"),
    ("users", "user list", "/users"),
    ("role", "role get app", "/perm"),
    ("lease", "lease timetolive $LEASE", "/granted-ttl"),
];
const LEASE: i64 = 0x7fff_0000;

fn records() -> PathBuf {
    project_root().join("tests/interop/tests/promises/releases")
}

#[test]
fn every_release_is_still_served() {
    if std::env::var_os("RETCD_BLESS").is_some() {
        record_data_dir();
        fs::write(records().join(VERSION), Vec::from_iter(surface::of_now()).join("\n") + "\n").unwrap();
    }
    let (now, mut versions) = (surface::of_now(), Vec::new());
    for record in fs::read_dir(records()).unwrap().map(Result::unwrap) {
        let (version, text) =
            (record.file_name().into_string().unwrap(), fs::read_to_string(record.path()).unwrap());
        let gone = Vec::from_iter(text.lines().filter(|line| !now.contains(*line)));
        assert!(gone.is_empty(), "{version} had: {gone:#?}");

        let fixture = Fixture::unpack(&format!("retcd-{version}"));
        let mut member = Member::on(fixture.data_dir());
        member.start(&program("retcd"), &[]);
        for (name, question, data) in QUESTIONS {
            let expected: Value = serde_json::from_str(&fixture.expected(name)).unwrap();
            assert_eq!(
                ask(&member, question).pointer(data).unwrap(),
                expected.pointer(data).unwrap(),
                "{version}: {name}"
            );
        }
        versions.push(version);
    }
    assert!(versions.contains(&VERSION.to_owned()), "record this version with RETCD_BLESS=1");
}

fn shell(member: &Member, line: &str) -> String {
    let mut shell = command("sh".as_ref());
    shell.env("ETCDCTL_ENDPOINTS", member.client_url()).env("LEASE", format!("{LEASE:x}"));
    shell.env("retcdctl", program("retcdctl")).env("retcdutl", program("retcdutl"));
    output_of(shell.args(["-c", line]).current_dir(member.data_dir().parent().unwrap()))
}

fn ask(member: &Member, question: &str) -> Value {
    serde_json::from_str(&shell(member, &format!("$retcdctl {question} -w json"))).unwrap()
}

/// A killed member's, so that its last writes are only in the log.
fn record_data_dir() {
    let (scratch, name) = (tempfile::tempdir().unwrap(), format!("retcd-{VERSION}"));
    let expected = scratch.path().join(&name).join("expected");
    fs::create_dir_all(&expected).unwrap();
    let mut member = Member::on(expected.with_file_name("data"));
    start(&mut member, &program("retcd"), "3.7", &["--snapshot-count=50", "--backend-batch-interval=1h"]);
    let client = Client::of(&member);
    write_randomly(&client, &mut fastrand::Rng::with_seed(1), 200);
    client.answer(
        client
            .lease()
            .lease_grant(retcd_formats::etcdserverpb::LeaseGrantRequest { id: LEASE, ttl: 1 << 20 }),
    );
    for line in [
        "user add app:pw",
        "role add app",
        "role grant-permission app read app --prefix",
        "snapshot save backup.db",
        "put leased v --lease $LEASE",
    ] {
        shell(&member, &format!("$retcdctl {line}"));
    }
    for (name, question, _) in QUESTIONS {
        fs::write(expected.join(name).with_extension("json"), ask(&member, question).to_string()).unwrap();
    }
    member.kill();
    let archive = project_root().join(format!("tests/fixtures/{name}.tar.xz"));
    output_of(
        command("tar".as_ref())
            .current_dir(&scratch)
            .args(["--owner=0", "--group=0", "--numeric-owner", "-cJf"])
            .arg(archive)
            .arg(name),
    );
}
