//! Shows that a backup of retcd can be restored for etcd, and one of etcd for retcd, with etcd's own tools.

use std::path::Path;

use retcd_interop::{Client, Served, output_of, start, write_randomly};
use retcd_testkit::{Member, command, for_seeds, peer, program};

retcd_testkit::for_each_version!(etcd_serves_retcds_backup, retcd_serves_etcds_backup);

fn etcd_serves_retcds_backup(version: &str) {
    back_up_and_restore(
        version,
        &program("retcd"),
        &[&format!("--etcd-version={version}")],
        &peer(version, "etcd"),
        &[],
    );
}

fn retcd_serves_etcds_backup(version: &str) {
    back_up_and_restore(
        version,
        &peer(version, "etcd"),
        &[],
        &program("retcd"),
        &[&format!("--etcd-version={version}")],
    );
}

fn back_up_and_restore(version: &str, from: &Path, from_flags: &[&str], to: &Path, to_flags: &[&str]) {
    for_seeds(1, |rng| {
        let mut source = Member::new();
        let mut restored = Member::new();
        start(&mut source, from, version, from_flags);
        write_randomly(&Client::of(&source), rng, 150);

        let backup = source.scratch().join("backup.db");
        let mut save = command(&peer(version, "etcdctl"));
        output_of(save.args(["--endpoints", &source.client_url(), "snapshot", "save"]).arg(&backup));
        assert_eq!(output_of(command(&peer("3.7", "bbolt")).arg("check").arg(&backup)), "OK\n");

        // Until 3.5 it was etcdctl that restored.
        let tool = if version < "3.6" { peer(version, "etcdctl") } else { peer("3.7", "etcdutl") };
        let identity = restored
            .flags()
            .into_iter()
            .filter(|flag| !flag.contains("listen") && !flag.contains("client-urls"));
        output_of(command(&tool).args(["snapshot", "restore"]).arg(&backup).args(identity));
        start(&mut restored, to, version, to_flags);
        Served::by(&restored).assert_same_data(&Served::by(&source), "after the restore");
    });
}
