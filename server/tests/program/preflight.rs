//! `--preflight` reports whether a start would succeed, and changes no file.

use std::fs;

use retcd_testkit::tls::{Credential, KeyKind, Spec};
use retcd_testkit::{FIXTURES, Fixture, Member, command, tree_contents};

use crate::like_etcd::{flag, start};
use crate::{assert_says, server};

/// The report, which must end with this exit code.
#[track_caller]
fn preflight(member: &Member, flags: &[&str], exit_code: i32) -> String {
    let output = command(&server()).args(member.flags()).args(flags).arg("--preflight").output().unwrap();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(exit_code), "{report}");
    report
}

#[test]
fn it_names_the_version_of_each_real_data_dir_and_leaves_it_as_it_was() {
    for (name, version) in FIXTURES.into_iter().zip(["3.4", "3.5", "3.6", "3.7", "3.6"]) {
        let fixture = Fixture::unpack(name);
        let mut member = Member::on(fixture.data_dir());
        let before = tree_contents(&fixture.data_dir());
        member.add_flags(&["--log-outputs", fixture.data_dir().join("log").to_str().unwrap(), "--auto-tls"]);
        let report = preflight(&member, &[], 0);
        assert_says(
            &report,
            &[&format!("would act as etcd {version}, which can take"), "MiB are free", "through the v2 API"],
        );
        assert!(tree_contents(&fixture.data_dir()) == before);
    }
}

#[test]
fn it_fails_on_what_would_stop_a_start() {
    let fixture = Fixture::unpack("etcd-3.6");
    let member = Member::on(fixture.data_dir());
    for (flag, cause) in [
        ("--etcd-version=3.5", "invalid downgrade"),
        ("--wal-dir=absent", "FAIL  data"),
        ("--log-outputs=absent/log", "cannot log to absent/log"),
        ("--auth-token=jwt,sign-method=HS256,priv-key=absent", "cannot read absent"),
    ] {
        assert_says(&preflight(&member, &[flag], 1), &[cause, "preflight failed"]);
    }
    assert_says(
        &preflight(&member, &["--etcd-version=3.7"], 0),
        &["etcd 3.6 can take the data dir back only until"],
    );
    fs::write(fixture.db(), "not a db").unwrap();
    assert_says(&preflight(&member, &[], 1), &["FAIL  data"]);
}

#[test]
fn a_first_start_is_checked_without_making_the_dir() {
    let member = Member::new();
    assert_says(&preflight(&member, &[], 0), &["would be a first start", "would act as etcd 3.7"]);
    assert_says(&preflight(&member, &["--name=unlisted"], 1), &["couldn't find local name"]);
    assert!(!member.data_dir().exists());
}

#[test]
fn it_checks_the_certificates_of_a_running_member() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    assert_says(
        &preflight(&member, &[], 0),
        &["as a client: matches its key, and is valid for 36", "warnings: 0"],
    );
    let leaf = || Spec::leaf("a");
    let stranger = Credential::self_signed(&Spec::authority("stranger"));
    for (own, exit_code, finding) in [
        (ca.issue(&Spec { days: -9..-1, ..leaf() }), 1, "has expired"),
        (ca.issue(&Spec { usages: vec!["serverAuth"], ..leaf() }), 1, "reissue it with clientAuth"),
        (ca.issue(&Spec { days: -9..9, ..leaf() }), 0, "days are left; renew it"),
        (ca.issue(&Spec { names: vec!["localhost"], ..leaf() }), 0, "not 127.0.0.1"),
        (stranger.issue(&leaf()), 0, "unknown authority"),
    ] {
        let files = [flag("peer-cert-file", &own.cert_file), flag("peer-key-file", &own.key_file)];
        assert_says(
            &preflight(&member, &[&files[0], &files[1]], exit_code),
            &[finding, own.cert_file.to_str().unwrap()],
        );
    }
    assert_says(&preflight(&member, &[&flag("key-file", &ca.key_file)], 1), &["does not match"]);
    let weak = Credential::self_signed(&Spec { key: KeyKind::Rsa(512), ..Spec::authority("weak") });
    let flags = [&*flag("trusted-ca-file", &weak.cert_file)];
    assert_says(&preflight(&member, &flags, 0), &["CN=weak\" has a key of an unsupported"]);
}
