//! retcd heals and rejoins among etcd members, never takes what etcd has written for damage, and costs the Go
//! client only its calls in flight when it is fenced.

use std::fs;
use std::process::Command;
use std::time::Duration;

use fastrand::Rng;
use retcd_client::Tls;
use retcd_formats::etcdserverpb::{DefragmentRequest, HashRequest, RangeRequest};
use retcd_interop::cluster::{
    Cluster, JEWEL, PATIENCE, PRECIOUS, RETCD, SPOILT, get, jewel_and_fillers, server, short_log,
};
use retcd_interop::{Kubeadm, Process, output_of, write_randomly};
use retcd_testkit::{Member, project_root, tls, wait_until};

retcd_testkit::for_each_version!(
    from 3.5: heals_among_etcd_under_kubeadms_certificates,
    turns_with_etcd_on_a_dir_raise_no_false_alarm,
    rejoins_among_etcd,
);

const HEALS: &str = "retcd_heals_total";
const CONFIRMED: &str = "retcd_checksums_confirmed";
/// This is generous, since it only ends a test that has failed anyway.
const TIME_MAX: Duration = Duration::from_secs(60);
const RECEIVED_SNAPSHOT: &str = "received and saved database snapshot";

/// Three members that have kubeadm's certificates, and its flags for them.
struct KubeadmCluster {
    cluster: Cluster,
    kubeadm: Kubeadm,
}

impl KubeadmCluster {
    fn of(version: &str) -> KubeadmCluster {
        let mut cluster = Cluster::unstarted(3);
        let kubeadm = Kubeadm::generate(cluster[0].scratch(), "v1.34.3");
        let is_for_tls = |flag: &&str| flag.contains("-file=") || flag.contains("client-cert-auth");
        let flags = Vec::from_iter(kubeadm.flags().filter(is_for_tls));
        assert_eq!(flags.len(), 8, "{flags:?}");
        for member in cluster.iter_mut() {
            member.add_flags(&flags);
            tls::use_https(member, None);
        }
        cluster.start_all(&[version; 3]);
        KubeadmCluster { cluster, kubeadm }
    }

    /// A client of member `n` with the apiserver's certificate.
    async fn client(&self, n: usize) -> retcd_client::Client {
        let [ca, certificate, key] =
            ["etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"]
                .map(|name| self.kubeadm.file(name));
        let builder = retcd_client::Client::builder([self.cluster[n].client_url()]);
        let builder = builder.tls(Tls::new().ca_file(ca).identity_files(certificate, key));
        builder.timeout(TIME_MAX).connect().await.unwrap()
    }

    /// Waits for the first heal since the start of member 2, and checks what it has left.
    async fn assert_heals(&mut self, evidence: &str) {
        self.cluster[2].wait_for_metric(HEALS, 1.0);
        self.cluster[2].wait_ready();
        self.cluster[2].take_evidence(evidence, SPOILT);
        self.assert_all_agree().await;
    }

    async fn assert_all_agree(&self) {
        let revision = self.client(2).await.put("later", "v").await.unwrap().header.unwrap().revision;
        let mut hashes = Vec::new();
        for n in self.cluster.all() {
            let client = self.client(n).await;
            // This read also waits until the member has that revision.
            assert_eq!(client.get(JEWEL).await.unwrap().kvs[0].value, PRECIOUS, "from member {n}");
            hashes.push(client.hash_kv(revision).await.unwrap().hash);
        }
        assert_eq!(hashes, [hashes[0]; 3]);
    }
}

#[tokio::main]
async fn heals_among_etcd_under_kubeadms_certificates(version: &str) {
    let mut members = KubeadmCluster::of(version);
    let writer = members.client(0).await;
    for request in jewel_and_fillers() {
        writer.send(request).await.unwrap();
    }
    wait_for_cluster_version(&members.cluster[2], version);
    members.cluster.swap(2, RETCD, &[]);
    members.cluster[2].wait_for_metric(CONFIRMED, 1.0);

    let client = members.client(2).await;
    // The Hash call commits the db, after which the value is no longer served from memory.
    client.send(HashRequest {}).await.unwrap();
    members.cluster[2].alter_db(PRECIOUS, SPOILT);
    // The client repeats the read that meets the damage, until the member has healed.
    let read_until_healed = async {
        while members.cluster[2].kept_dbs().is_empty() {
            assert_eq!(client.get(JEWEL).await.unwrap().kvs[0].value, PRECIOUS);
        }
    };
    tokio::time::timeout(TIME_MAX, read_until_healed).await.expect("no read has met the damage");
    members.assert_heals("db.damaged-").await;

    for (has_checksums, evidence) in [(true, "db.damaged-"), (false, "db.diverged-")] {
        members.cluster[2].stop();
        members.cluster[2].alter_db(PRECIOUS, SPOILT);
        if !has_checksums {
            members.cluster[2].delete_checksums();
        }
        members.cluster[2].spawn(&server(RETCD), &[]);
        members.assert_heals(evidence).await;
        assert_eq!(members.cluster[2].metric("retcd_fences_total"), Some(1.0));
    }

    members.cluster.swap(2, version, &[]);
    members.assert_all_agree().await;
}

/// Reads the version from the metrics, which need no certificate.
fn wait_for_cluster_version(member: &Member, version: &str) {
    member.wait_for_metric(&format!("etcd_cluster_version{{cluster_version=\"{version}\"}}"), 1.0);
}

/// Starts retcd on the dir of member 2, has it use every page, and kills it after some writes.
#[track_caller]
fn take_retcds_turn(cluster: &mut Cluster, rng: &mut Rng) {
    cluster.start(2, RETCD, &[]);
    cluster[2].wait_for_metric(CONFIRMED, 1.0);
    let client = cluster.client(2);
    client.backup(PATIENCE).unwrap();
    write_randomly(&client, rng, 30);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    cluster[2].assert_needed_no_healing();
    let log = cluster[2].log();
    assert!(!log.contains("damaged") && !log.contains("diverged"), "the log has a false alarm");
    cluster.write(2, 3);
    cluster[2].kill();
}

fn turns_with_etcd_on_a_dir_raise_no_false_alarm(version: &str) {
    retcd_testkit::for_seeds(1, |rng| {
        let mut cluster = Cluster::of(&[version; 3], &short_log(version));
        cluster.wait_for_version(2, version, version);
        cluster.make_leader(0);
        write_randomly(&cluster.client(2), rng, 30);
        cluster[2].kill();
        take_retcds_turn(&mut cluster, rng);

        // etcd finds retcd's checksums in the dir from here on, and leaves them out of date.
        cluster.start(2, version, &[]);
        cluster[2].kill();
        take_retcds_turn(&mut cluster, rng);

        cluster.start(2, version, &[]);
        write_randomly(&cluster.client(2), rng, 30);
        cluster[2].kill();
        take_retcds_turn(&mut cluster, rng);

        cluster.start(2, version, &[]);
        let client = cluster.client(2);
        client.answer(client.maintenance().defragment(DefragmentRequest {}));
        cluster[2].kill();
        take_retcds_turn(&mut cluster, rng);

        cluster.write(0, 60);
        cluster.start(2, version, &[]);
        cluster[2].wait_for_log(RECEIVED_SNAPSHOT);
        cluster[2].stop();
        take_retcds_turn(&mut cluster, rng);

        // For half a minute after it has sent a snapshot, etcd keeps its whole log. So another member leads.
        cluster.make_leader_among(1, &[0, 1]);
        cluster.write(1, 60);
        take_retcds_turn(&mut cluster, rng);
        cluster[2].wait_for_log(RECEIVED_SNAPSHOT);

        // The checksums of the installed db have outlived the kill.
        take_retcds_turn(&mut cluster, rng);
        assert!(!cluster[2].log().contains("rebuilt the db's page checksums"));
    });
}

fn rejoins_among_etcd(version: &str) {
    let mut cluster = Cluster::of(&[version, version, RETCD], &[]);
    cluster.wait_for_version(0, version, version);
    cluster.make_leader(0);
    cluster.write(2, 10);
    let old = cluster.id(2);
    cluster[2].kill();
    fs::remove_dir_all(cluster[2].data_dir()).unwrap();

    cluster[2].spawn(&server(RETCD), &["--rejoin"]);
    cluster[2].wait_for_log("finished rejoining the cluster");
    wait_until("it knows that it votes", || (!cluster.status(2).is_learner).then_some(()));
    assert_ne!(cluster.id(2), old);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert_eq!(cluster.ctl(0, "member list").unwrap().lines().count(), 3);
    // The cluster now needs its vote.
    cluster[1].kill();
    cluster.assert_equal_hashes(&[0, 2]);
}

#[test]
fn a_go_client_loses_at_most_its_calls_in_flight_when_a_member_is_fenced() {
    /// How many callers the Go program has.
    const CALLERS: i64 = 8;
    const PUTS: &str = r#"grpc_server_handled_total{grpc_code="OK",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"}"#;

    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("failover");
    let mut go = Command::new("go");
    go.args(["build", "-buildvcs=false", "-o"]).arg(&program).arg("./failover");
    output_of(go.current_dir(project_root().join("tests/interop/go")));

    // An election would cost calls too.
    let mut cluster = Cluster::of(&[RETCD; 3], &["--election-timeout=2000"]);
    cluster.swap(2, RETCD, &["--self-heal=false"]);
    cluster.make_leader(0);
    cluster.store_jewel();
    cluster.damage_jewel(2);

    let mut callers = Process::spawn(Command::new(&program).args(&cluster.urls), &scratch.path().join("log"));
    let wait_for_puts = |member: &Member| {
        // The series appears with a member's first call.
        let before = member.metric(PUTS).unwrap_or_default();
        wait_until("the member has answered more puts", || {
            member.metric(PUTS).filter(|puts| *puts > before + 100.0)
        });
    };
    let client = cluster.client(0);
    wait_until("every caller has begun", || {
        let keys = RangeRequest { range_end: "caller0".into(), ..get("caller/") };
        (client.answer(client.kv().range(keys)).count == CALLERS).then_some(())
    });
    wait_for_puts(&cluster[2]);

    cluster.stall_apply(2, 0);
    wait_for_puts(&cluster[1]);
    cluster.swap(2, RETCD, &[]);
    cluster[2].take_evidence("db.damaged-", SPOILT);
    wait_for_puts(&cluster[2]);

    cluster.ctl(0, "put stop now").unwrap();
    wait_until("the callers have ended", || (!callers.is_running()).then_some(()));
    let log = callers.log();
    let lost = log.lines().find_map(|line| line.strip_prefix("most calls lost by one caller: "));
    assert!(matches!(lost, Some("0" | "1")), "{log}");
    cluster.assert_equal_hashes(&[0, 1, 2]);
}
