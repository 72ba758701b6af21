//! Shows that random settings which start etcd also start retcd, and that the two members then behave alike.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use retcd_config::{AutoCompaction, MemberConfig, ProgramAction, parse_duration};
use retcd_interop::Process;
use retcd_testkit::tls::{self, Credential, Spec};
use retcd_testkit::{Port, command, for_seeds, http, http_get, peer, program, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::settings::{Ports, Settings};
use super::table;

retcd_testkit::for_each_version!(what_starts_etcd_starts_retcd_and_means_the_same);

fn what_starts_etcd_starts_retcd_and_means_the_same(version: &str) {
    let table = table::flags();
    let etcd = peer(version, "etcd");
    let known = BTreeSet::from_iter(table.keys().filter(|name| takes_flag(&etcd, name)).cloned());
    let rig = Rig::new();
    let mut tried = 0;
    let mut compared = 0;
    for_seeds(16, |rng| {
        let settings = Settings::random(rng, &table, &known, &rig.ports);
        tried += 1;
        let Ok(theirs) = rig.run(&etcd, &settings) else { return };
        // An old etcd passes over a variable or key that is newer than it, so the newest one checks that.
        let has_newer_setting =
            settings.values.iter().any(|(flag, _)| !flag.is_old && !known.contains(&flag.name));
        let ours = match rig.run(&program("retcd"), &settings) {
            Ok(ours) => ours,
            Err(_) if has_newer_setting && rig.run(&peer("3.7", "etcd"), &settings).is_err() => return,
            Err(log) => panic!("etcd {version} starts, and retcd does not:\n{settings}\n{log}"),
        };
        assert_eq!(ours.behaviour, theirs.behaviour, "retcd and etcd {version} on\n{settings}");
        compare_with_start_line(&settings, &known, &theirs);
        compared += 1;
    });
    println!("etcd {version} started on {compared} of {tried}");
    assert!(tried == 1 || compared * 3 >= tried, "too few settings start etcd for this test to mean much");
}

fn takes_flag(etcd: &Path, name: &str) -> bool {
    let output = command(etcd).args([&format!("--{name}=1"), "--version"]).output().unwrap();
    !String::from_utf8_lossy(&output.stderr).contains("not defined")
}

struct Rig {
    ports: Ports,
    authority: Credential,
    own: Credential,
}

/// A member that has started, and is stopped again.
struct StartedMember {
    behaviour: Value,
    log: String,
    dir: TempDir,
}

impl Rig {
    fn new() -> Rig {
        let authority = Credential::self_signed(&Spec::authority("ca"));
        let own = authority.issue(&Spec::leaf(""));
        let ports = Ports { client: Port::reserve(), peer: Port::reserve(), metrics: Port::reserve() };
        Rig { ports, authority, own }
    }

    /// Starts a server with these settings and records its behaviour. If it does not serve, the error is its
    /// log.
    fn run(&self, server: &Path, settings: &Settings) -> Result<StartedMember, String> {
        let dir = TempDir::new().unwrap();
        let tls_files = [
            ("ca.pem", &*self.authority.cert_file),
            ("cert.pem", &self.own.cert_file),
            ("key.pem", &self.own.key_file),
        ];
        settings.prepare(dir.path(), &tls_files);
        let mut start = command(server);
        start.args(&settings.args).envs(settings.variables.clone()).current_dir(&dir);
        let mut process = Process::spawn(&mut start, &dir.path().join("output"));
        let has_leader = wait_until("the member has a leader, or has ended", || {
            if !process.is_running() {
                return Some(false);
            }
            let (_, metrics) = http_get(self.ports.metrics.address(), "/metrics").ok()?;
            metrics.contains("etcd_server_has_leader 1").then_some(true)
        });
        if !has_leader {
            return Err(process.log());
        }
        let Some(members) = self.member_list(settings) else { return Err(process.log()) };
        let range = r#"{"key": "YQ=="}"#;
        // etcd's gateway calls its own port, which some TLS settings make fail. So only its presence counts.
        let gateway = self.ask(settings, Some(&self.own), "POST /v3/kv/range", range);
        let behaviour = json!({
            "members": members,
            "dirs": (["snap", "wal"].map(|kind| dirs_of(dir.path(), kind))),
            "without a certificate": self.ask(settings, None, "GET /version", ""),
            "has a gateway": gateway.map(|(status, _)| status != 404),
        });
        Ok(StartedMember { behaviour, log: process.log(), dir })
    }

    /// The member's id, name and URLs.
    fn member_list(&self, settings: &Settings) -> Option<String> {
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        etcdctl.args(["member", "list", &format!("--endpoints={}", self.ports.client.address())]);
        if settings.is_tls {
            etcdctl.arg("--cacert").arg(&self.authority.cert_file);
            etcdctl.arg("--cert").arg(&self.own.cert_file).arg("--key").arg(&self.own.key_file);
        }
        // The member has a leader a moment before it has published its URLs.
        wait_until("the member has published itself", || {
            let output = etcdctl.output().unwrap();
            let list = String::from_utf8(output.stdout).unwrap();
            if list.contains(", , ") {
                return None;
            }
            Some(output.status.success().then_some(list))
        })
    }

    /// The HTTP status and the origin that is allowed, or `None` if the connection is refused.
    fn ask(
        &self,
        settings: &Settings,
        caller: Option<&Credential>,
        target: &str,
        body: &str,
    ) -> Option<(u16, String)> {
        let address = self.ports.client.address();
        let connection: http::Connection = if settings.is_tls {
            Box::new(tls::connect(address, caller).ok()?)
        } else {
            Box::new(http::connect(address).ok()?)
        };
        let response = http::send(connection, target, &["Origin: http://a.test:1"], body).ok()?;
        Some((response.status, response.header("access-control-allow-origin").unwrap_or_default().into()))
    }
}

/// Where below `root` the db (`snap`) or the log (`wal`) is.
fn dirs_of(root: &Path, kind: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut unread = vec![root.to_owned()];
    while let Some(dir) = unread.pop() {
        for path in std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                unread.push(path);
            } else if path.ends_with(format!("{kind}/db")) || path.extension().is_some_and(|it| it == kind) {
                found.push(dir.strip_prefix(root).unwrap().to_owned());
            }
        }
    }
    // A Raft snapshot has the extension `snap` too, and lies beside the db.
    found.dedup();
    found
}

/// etcd logs the settings in force, unless its level or its logger forbids that.
fn compare_with_start_line(settings: &Settings, known: &BTreeSet<String>, theirs: &StartedMember) {
    let Some(line) = theirs.log.lines().find(|line| line.contains("starting an etcd server")) else { return };
    let fields: Value = serde_json::from_str(&line[line.find('{').unwrap()..]).unwrap();
    let ours = logged_settings(&config_of(settings, theirs.dir.path()));
    for (flag, value) in settings.values.iter().filter(|(flag, _)| known.contains(&flag.name)) {
        let Some((field, our_value)) = ours.get(flag.current_name.as_str()) else { continue };
        // With these, etcd logs what it was given, and puts its default in force later.
        let is_default = matches!(value.as_str(), "" | "0" | "0s") || value.starts_with('-');
        let is_ignored_key = settings.file.is_some() && flag.name == "experimental-max-learners"
            || settings.file.is_some() && flag.name.starts_with("experimental-snapshot-catchup");
        let Some(their_value) = fields.get(field).filter(|_| !is_default && !is_ignored_key) else {
            continue;
        };
        let their_value = match their_value.as_str().map(parse_duration) {
            Some(Ok(time)) => json!(time.as_nanos()),
            _ => their_value.clone(),
        };
        assert_eq!(*our_value, their_value, "{field}, on\n{settings}");
    }
}

fn config_of(settings: &Settings, dir: &Path) -> MemberConfig {
    let absolute = |text: &String| text.replace("etcd.yaml", dir.join("etcd.yaml").to_str().unwrap());
    let args = Vec::from_iter(settings.args.iter().map(absolute));
    let variables =
        Vec::from_iter(settings.variables.iter().map(|(name, text)| (name.clone(), absolute(text))));
    match retcd_config::parse(&args, &variables).unwrap().command {
        ProgramAction::Serve(config) => *config,
        other => panic!("{other:?}"),
    }
}

/// For each flag that etcd's start line shows: the field's name, and retcd's value. Times are in nanoseconds.
fn logged_settings(config: &MemberConfig) -> BTreeMap<&'static str, (&'static str, Value)> {
    let nanos = |time: Duration| json!(time.as_nanos());
    let retention = match config.auto_compaction() {
        None => json!(0),
        Some(AutoCompaction::Periodic(time)) => nanos(time),
        Some(AutoCompaction::Revision(count)) => json!(count),
    };
    let named_alike = [
        ("force-new-cluster", json!(config.force_new_cluster)),
        ("heartbeat-interval", nanos(config.heartbeat_interval)),
        ("election-timeout", nanos(config.election_timeout)),
        ("initial-election-tick-advance", json!(config.initial_election_tick_advance)),
        ("snapshot-count", json!(config.snapshot_count)),
        ("max-wals", json!(config.max_wals)),
        ("max-snapshots", json!(config.max_snapshots)),
        ("snapshot-catchup-entries", json!(config.snapshot_catchup_entries)),
        ("cors", json!(config.cors)),
        ("host-whitelist", json!(config.host_whitelist)),
        ("initial-cluster-token", json!(config.initial_cluster_token)),
        ("quota-backend-bytes", json!(config.quota_backend_bytes)),
        ("max-request-bytes", json!(config.max_request_bytes)),
        ("max-concurrent-streams", json!(config.max_concurrent_streams)),
        ("max-learners", json!(config.max_learners)),
        ("pre-vote", json!(config.pre_vote)),
        ("auto-compaction-retention", retention),
        ("discovery-dial-timeout", nanos(config.discovery_dial_timeout)),
        ("discovery-request-timeout", nanos(config.discovery_request_timeout)),
        ("discovery-keepalive-time", nanos(config.discovery_keepalive_time)),
        ("discovery-keepalive-timeout", nanos(config.discovery_keepalive_timeout)),
        ("discovery-insecure-transport", json!(config.discovery_insecure_transport)),
        ("discovery-insecure-skip-tls-verify", json!(config.discovery_insecure_skip_tls_verify)),
    ];
    let mut all = BTreeMap::from_iter(named_alike.map(|(flag, value)| (flag, (flag, value))));
    all.insert("corrupt-check-time", ("corrupt-check-time-interval", nanos(config.corrupt_check_time)));
    all.insert(
        "compact-hash-check-time",
        ("compact-check-time-interval", nanos(config.compact_hash_check_time)),
    );
    all.insert("downgrade-check-time", ("downgrade-check-interval", nanos(config.downgrade_check_time)));
    all
}
