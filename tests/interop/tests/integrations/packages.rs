//! Shows that the archive, the Debian packages and the image that `packaging/build` makes work when they are
//! unpacked outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{self, SHA256};
use retcd_interop::{Served, output_of, start};
use retcd_testkit::{Fixture, Member, command, peer, program, project_root};
use serde_json::Value;

use crate::kubernetes::Pod;

#[test]
fn the_packages_work() {
    let dir = tempfile::tempdir().unwrap();
    let dist = dir.path().join("dist");
    let mut build = command(&project_root().join("packaging/build"));
    let programs = ["retcdctl", "retcdutl", "retcd"].map(program);
    output_of(build.env("RETCD_PROGRAMS", programs[0].parent().unwrap()).env("RETCD_DIST", &dist));
    shell(
        dir.path(),
        "mkdir archive && tar -C archive --strip-components=1 -xf dist/*.tar.gz && archive/bin/retcd --version",
    );
    the_debs_take_over_a_dir_and_hand_it_back(dir.path());
    the_image_runs_kubeadms_command(dir.path());
}

fn shell(dir: &Path, line: &str) -> String {
    output_of(command("sh".as_ref()).args(["-c", line]).current_dir(dir))
}

fn the_debs_take_over_a_dir_and_hand_it_back(dir: &Path) {
    shell(dir, "for deb in dist/*.deb; do dpkg-deb -x $deb deb; done");
    assert!(shell(dir, "zcat deb/usr/share/man/man1/retcdctl.1.gz").contains(".SH \"retcdctl member add\""));
    assert!(
        shell(dir, "cat deb/usr/share/bash-completion/completions/retcdutl").contains("accept-data-loss")
    );
    let licenses = shell(dir, "zcat deb/usr/share/doc/retcd/third-party-licenses.gz");
    assert!(licenses.contains("==== aws-lc-sys ") && licenses.contains("Copyright (c) Tokio Contributors"));
    assert!(!licenses.contains("==== liblzma "), "only tests use that");
    let fixture = Fixture::unpack("etcd-3.5");
    let bin = dir.join("deb/usr/bin");
    let mut member = Member::on(fixture.data_dir());
    start(&mut member, &bin.join("etcd"), "3.5", &[]);
    output_of(command(&bin.join("etcdctl")).args(["--endpoints", &member.client_url(), "put", "k", "v"]));
    let served = Served::by(&member);
    member.stop();
    output_of(command(&bin.join("etcdutl")).arg("check").arg(member.data_dir()));
    start(&mut member, &peer("3.5", "etcd"), "3.5", &[]);
    Served::by(&member).assert_same(&served, "after the way back");
}

fn the_image_runs_kubeadms_command(dir: &Path) {
    shell(dir, "mkdir image root && tar -C image -xf dist/etcd-3.6.5-retcd.1.oci.tar");
    let json = |path: PathBuf| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let blob = |descriptor: &Value| {
        let digest = descriptor["digest"].as_str().unwrap();
        let path = dir.join("image/blobs").join(digest.replace(':', "/"));
        assert_eq!(hex::encode(digest::digest(&SHA256, &fs::read(&path).unwrap())), digest[7..]);
        path
    };
    let manifest = json(blob(&json(dir.join("image/index.json"))["manifests"][0]));
    shell(dir, &format!("tar -C root -xf {}", blob(&manifest["layers"][0]).display()));

    // The certificates go where the pod's volume would be.
    let host = tempfile::tempdir().unwrap();
    let root = dir.join("root");
    let pod = Pod::generate(host.path(), "v1.34.3");
    shell(dir, &format!("cp -a --parents {} root", host.path().display()));
    let config = json(blob(&manifest["config"]));
    let mut chroot = command("/usr/bin/unshare".as_ref());
    chroot.env_clear().envs(
        config["config"]["Env"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pair| pair.as_str().unwrap().split_once('=').unwrap()),
    );
    let _etcd = pod.run_by(chroot.args(["--map-root-user", "--root"]).arg(root).arg("etcd"), dir);
    assert_eq!(pod.kubeadm.etcdctl(&pod.url(), "put k v"), "OK\n");
    assert!(pod.kubeadm.etcdctl(&pod.url(), "endpoint status").contains(", 3.6."));
}
