//! Shows that etcd and retcd accept each other's certificates, with every kind of key and both TLS versions,
//! and that etcdctl can log in to retcd with a certificate.

use std::path::Path;

use retcd_interop::output_of;
use retcd_testkit::tls::{self, Credential, KeyKind, Spec};
use retcd_testkit::{Member, command, peer, program, tree_contents};
use serde_json::json;

use crate::like_etcd::{answer, enable_auth, flag, start};
use crate::server;

/// Starts two members, neither of which can commit without the other.
fn run_pair(members: &mut [Member], programs: [&Path; 2]) {
    for (member, program) in members.iter_mut().zip(programs) {
        member.spawn(program, &[]);
    }
    for member in members.iter_mut() {
        member.wait_ready();
    }
    for (writer, reader) in [(0, 1), (1, 0)] {
        let written = answer(&members[writer], "", "kv/put", json!({"key": "YQ=="}));
        let read = answer(&members[reader], "", "kv/range", json!({"key": "YQ=="}));
        assert_eq!(read["kvs"][0]["mod_revision"], written["header"]["revision"]);
    }
    for member in members.iter_mut() {
        member.kill();
    }
}

#[test]
fn each_uses_the_self_signed_files_that_the_other_made() {
    let etcd = server();
    let retcd = program("retcd");
    let mut members = Member::cluster(2);
    for member in &mut members {
        tls::use_https(member, None);
        member.add_flags(&["--auto-tls", "--peer-auto-tls"]);
    }
    let files = |members: &[Member]| {
        Vec::from_iter(members.iter().map(|member| tree_contents(&member.data_dir().join("fixtures"))))
    };
    run_pair(&mut members, [&etcd, &retcd]);
    let made = files(&members);
    assert!(!made[0].is_empty(), "etcd made no files");
    assert_eq!(made[0].len(), made[1].len());
    run_pair(&mut members, [&retcd, &etcd]);
    assert!(files(&members) == made, "the files were made again");
}

#[test]
fn a_mixed_pair_speaks_mutual_tls_of_either_version() {
    for (version, tls_version) in [("3.5", "--tls-max-version=TLS1.2"), ("3.7", "--tls-min-version=TLS1.3")] {
        let ca = Credential::self_signed(&Spec::authority("ca"));
        let mut members = Member::cluster(2);
        for member in &mut members {
            ca.equip(member);
            member.add_flags(&[tls_version]);
        }
        members[1].set_variable("RETCD_ETCD_VERSION", version);
        run_pair(&mut members, [&peer(version, "etcd"), &program("retcd")]);
    }
}

#[test]
fn a_mixed_pair_signs_and_verifies_with_every_kind_of_key() {
    use KeyKind::*;
    for key in [Rsa(1024), Rsa(2048), P384, P521, Ed25519] {
        let ca = Credential::self_signed(&Spec { key, ..Spec::authority("ca") });
        let own = ca.issue(&Spec { key, ..Spec::leaf("member") });
        for tls_version in ["--tls-max-version=TLS1.2", "--tls-min-version=TLS1.3"] {
            let mut members = Member::cluster(2);
            for member in &mut members {
                ca.equip(member);
                member.add_flags(&[
                    &flag("peer-cert-file", &own.cert_file),
                    &flag("peer-key-file", &own.key_file),
                ]);
                member.add_flags(&[tls_version, "--heartbeat-interval=50", "--election-timeout=500"]);
            }
            run_pair(&mut members, [&server(), &program("retcd")]);
        }
    }
}

#[test]
fn etcdctl_logs_in_with_its_certificate() {
    let ca = Credential::self_signed(&Spec { key: KeyKind::Rsa(2048), ..Spec::authority("ca") });
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    enable_auth(&member);
    member.stop();
    member.start(&program("retcd"), &[]);
    let etcdctl = |user: &Credential| {
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        etcdctl.args([
            flag("cacert", &ca.cert_file),
            flag("cert", &user.cert_file),
            flag("key", &user.key_file),
        ]);
        etcdctl.args(["--endpoints", &member.client_url(), "put", "a", "b"]);
        etcdctl
    };
    let [root, stranger] = ["root", "stranger"]
        .map(|name| ca.issue(&Spec { key: KeyKind::Rsa(2048), names: vec![], ..Spec::leaf(name) }));
    assert_eq!(output_of(&mut etcdctl(&root)), "OK\n");
    assert!(
        String::from_utf8_lossy(&etcdctl(&stranger).output().unwrap().stderr).contains("permission denied")
    );
}
