//! Shows that neither etcd nor retcd touches a data dir that the other is serving.

use std::path::Path;

use fastrand::Rng;
use retcd_interop::{Client, Served, start, write_randomly};
use retcd_testkit::{Member, peer, program, wait_until};

retcd_testkit::for_each_version!(etcd_locks_retcd_out, retcd_locks_etcd_out);

fn etcd_locks_retcd_out(version: &str) {
    contend(version, &peer(version, "etcd"), &[], &program("retcd"), |log, holder| {
        log.contains(&format!("(pid {holder})"))
    });
}

fn retcd_locks_etcd_out(version: &str) {
    // etcd waits for the db's lock without end, and says so after ten seconds.
    contend(
        version,
        &program("retcd"),
        &[&format!("--etcd-version={version}")],
        &peer(version, "etcd"),
        |log, _| log.contains("flocked by another process") || log.contains("another etcd process is using"),
    );
}

fn contend(version: &str, first: &Path, flags: &[&str], second: &Path, explains: fn(&str, u32) -> bool) {
    let mut holder = Member::new();
    start(&mut holder, first, version, flags);
    write_randomly(&Client::of(&holder), &mut Rng::with_seed(0), 30);

    let mut intruder = Member::on(holder.data_dir());
    intruder.spawn(second, &[]);
    wait_until("the second server says that the dir is taken", || {
        explains(&intruder.log(), holder.pid()).then_some(())
    });
    assert!(!intruder.is_healthy());
    drop(intruder);

    write_randomly(&Client::of(&holder), &mut Rng::with_seed(1), 60);
    let served = Served::by(&holder);
    holder.kill();
    start(&mut holder, second, version, &[]);
    Served::by(&holder).assert_same(&served, "once the dir is free");
}
