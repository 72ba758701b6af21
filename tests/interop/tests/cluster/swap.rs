//! A live etcd cluster becomes retcd one member at a time, and etcd again.

use retcd_interop::Kubeadm;
use retcd_interop::cluster::{Cluster, RETCD};
use retcd_testkit::tls::use_https;
use retcd_testkit::{Member, Port};

use crate::traffic::Traffic;

retcd_testkit::for_each_version!(from 3.5: there_and_back);

/// Replaces each etcd member by retcd and back. `check_own_port` runs after each replacement, to test the TLS
/// client port, which the traffic does not use.
fn swap_under_traffic(mut cluster: Cluster, version: &str, check_own_port: impl Fn(&Member)) {
    for member in cluster.iter_mut() {
        member.add_flags(&["--snapshot-count=100"]);
    }
    cluster.start_all(&[version; 3]);
    cluster.wait_for_version(0, version, version);
    cluster.enable_auth();
    let traffic = Traffic::start(&cluster);
    for program in [RETCD, version] {
        for n in 0..3 {
            traffic.wait_for_writes(20);
            cluster.swap(n, program, &[]);
            cluster.assert_equal_hashes(&[0, 1, 2]);
            cluster.make_leader(n);
            traffic.wait_for_writes(60);
            cluster.assert_equal_hashes(&[0, 1, 2]);
            cluster.wait_for_version(n, version, version);
            check_own_port(&cluster[n]);
        }
    }
    traffic.assert_nothing_lost(&cluster);
}

/// The members talk TLS to each other and on their usual client port. The traffic gets a plain one.
fn with_plain_ports(cluster: &mut Cluster) -> Vec<Port> {
    let ports: Vec<_> = cluster.iter().map(|_| Port::reserve()).collect();
    for (member, port) in cluster.iter_mut().zip(&ports) {
        member.add_flags(&[&format!("--listen-client-urls={},{}", member.client_url(), port.url())]);
    }
    cluster.urls = ports.iter().map(Port::url).collect();
    ports
}

fn there_and_back(version: &str) {
    swap_under_traffic(Cluster::unstarted(3), version, |_| ());
}

#[test]
fn there_and_back_with_generated_certificates() {
    for version in ["3.5", "3.7"] {
        let mut cluster = Cluster::unstarted(3);
        for member in cluster.iter_mut() {
            use_https(member, None);
            member.add_flags(&["--auto-tls", "--peer-auto-tls"]);
        }
        let _ports = with_plain_ports(&mut cluster);
        swap_under_traffic(cluster, version, |member| {
            assert_eq!(member.send("GET /health", &[], "").json()["health"], "true")
        });
    }
}

#[test]
fn there_and_back_with_kubeadms_certificates() {
    let mut cluster = Cluster::unstarted(3);
    let dir = tempfile::tempdir().unwrap();
    let kubeadm = Kubeadm::generate(dir.path(), "v1.34.3");
    let flags: Vec<_> = kubeadm
        .flags()
        .filter(|flag| ["-file=", "-auth=", "-gates="].iter().any(|kind| flag.contains(kind)))
        .collect();
    for member in cluster.iter_mut() {
        use_https(member, None);
        member.add_flags(&flags);
    }
    let _ports = with_plain_ports(&mut cluster);
    let read = |member: &Member| kubeadm.etcdctl(&member.client_url(), "--user=app:secret get app-leased");
    swap_under_traffic(cluster, "3.6", |member| assert_eq!(read(member), "app-leased\nv\n"));
}

#[test]
fn a_stopped_3_4_cluster_runs_as_retcd_and_goes_back() {
    let mut cluster = Cluster::of(&["3.4"; 3], &["--snapshot-count=20"]);
    cluster.wait_for_version(0, "3.4", "3.4");
    let mut expected = None;
    for (turn, next) in [RETCD, "3.4", RETCD, "3.4", "3.4"].into_iter().enumerate() {
        if let Some(expected) = &expected {
            for member in cluster.iter() {
                retcd_interop::Served::by(member).assert_same(expected, "after the change");
            }
        }
        retcd_interop::write_randomly(
            &cluster.client(turn % 3),
            &mut fastrand::Rng::with_seed(turn as u64),
            60,
        );
        cluster.ctl(1, &format!("user add user{turn}:secret")).unwrap();
        cluster.assert_equal_hashes(&[0, 1, 2]);
        cluster.wait_for_version(2, "3.4", "3.4");
        expected = Some(retcd_interop::Served::by(&cluster[0]));
        for member in cluster.iter_mut() {
            if turn < 2 {
                member.stop();
            } else {
                member.kill();
            }
        }
        cluster.start_all(&[next; 3]);
    }
    cluster.enable_auth();
    for turn in 0..5 {
        cluster.client(1).as_user(&format!("user{turn}"), "secret").unwrap();
    }
}
