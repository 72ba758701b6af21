//! A cluster of real processes, each of which runs retcd or a version of etcd. Tests refer to a member by its
//! index. Only the functions that name etcd or etcdctl need `tests/peers/install`, so the tests that need
//! only Rust use this harness too.

mod damage;
mod fault;
mod links;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use retcd_formats::authpb::Permission;
use retcd_formats::etcdserverpb::*;
use retcd_testkit::{Member, command, http_get, peer, program, wait_until};

pub use self::damage::{JEWEL, LAST_FILLER, PRECIOUS, SPOILT, jewel_and_fillers, txn_on_jewel};
pub use self::fault::MemberFault;
pub use self::links::Links;
use crate::Client;

/// Passed in place of an etcd version to run retcd.
pub const RETCD: &str = "retcd";
/// How long one attempt at a call waits for its answer.
pub const PATIENCE: Duration = Duration::from_secs(3);
pub const PASSWORD: &str = "secret";
const TIMING: [&str; 3] = ["--heartbeat-interval=50", "--election-timeout=500", "--bcrypt-cost=4"];

/// It dereferences to its members, so `cluster[n]` is the process of member `n`.
pub struct Cluster {
    members: Vec<Member>,
    /// The URL at which the test reaches each member, without TLS.
    pub urls: Vec<String>,
    /// Whether [`Cluster::client`] and [`Cluster::ctl`] log in as root.
    pub has_auth: bool,
}

/// The server program for an etcd version, or for [`RETCD`].
pub fn server(version: &str) -> PathBuf {
    if version == RETCD { program("retcd") } else { peer(version, "etcd") }
}

pub fn put(key: &str, value: &str) -> PutRequest {
    PutRequest { key: key.to_owned().into(), value: value.to_owned().into(), ..Default::default() }
}

pub fn get(key: &str) -> RangeRequest {
    RangeRequest { key: key.to_owned().into(), ..Default::default() }
}

/// Flags with which a member that misses 30 entries needs a snapshot.
pub fn short_log(version: &str) -> [&'static str; 2] {
    let kept = if version == "3.5" {
        "--experimental-snapshot-catchup-entries=5"
    } else {
        "--snapshot-catchup-entries=5"
    };
    ["--snapshot-count=10", kept]
}

impl Cluster {
    /// Starts a new cluster that has one member for each of these versions.
    pub fn of(versions: &[&str], flags: &[&str]) -> Cluster {
        let mut cluster = Cluster::unstarted(versions.len());
        for member in cluster.iter_mut() {
            member.add_flags(flags);
        }
        cluster.start_all(versions);
        cluster
    }

    pub fn unstarted(size: usize) -> Cluster {
        let mut members = Member::cluster(size);
        for member in members.iter_mut() {
            member.add_flags(&TIMING);
        }
        Cluster { urls: members.iter().map(Member::client_url).collect(), members, has_auth: false }
    }

    /// Starts the first members, one for each version, and waits until they are healthy.
    pub fn start_all(&mut self, versions: &[&str]) {
        let programs: Vec<_> = versions.iter().map(|version| server(version)).collect();
        for (member, program) in self.iter_mut().zip(&programs) {
            member.spawn(program, &[]);
        }
        for member in self.iter_mut().take(versions.len()) {
            member.wait_ready();
        }
    }

    pub fn start(&mut self, n: usize, version: &str, flags: &[&str]) {
        self[n].start(&server(version), flags);
    }

    /// Stops member `n`, and starts `version` on its data dir.
    pub fn swap(&mut self, n: usize, version: &str, flags: &[&str]) {
        self[n].stop();
        self.start(n, version, flags);
    }

    /// Adds a member through member 0 and gives it the flags to join, but does not start it. Returns its
    /// index and its id.
    pub fn add(&mut self, is_learner: bool) -> (usize, u64) {
        let mut new = Member::new();
        let name = format!("added{}", self.len());
        let client = self.client(0);
        let request = MemberAddRequest { peer_ur_ls: vec![new.peer_url()], is_learner };
        // The strict reconfiguration check refuses this until the members have been connected for some seconds.
        let added = wait_until("the member is added", || {
            client.attempt(PATIENCE, client.cluster().member_add(request.clone())).ok()
        });
        let entry = |member: &retcd_formats::etcdserverpb::Member| {
            format!("{}={}", if member.name.is_empty() { &name } else { &member.name }, member.peer_ur_ls[0])
        };
        let all = added.members.iter().map(entry).collect::<Vec<_>>().join(",");
        new.add_flags(&TIMING);
        new.add_flags(&[
            &format!("--name={name}"),
            &format!("--initial-cluster={all}"),
            "--initial-cluster-state=existing",
        ]);
        self.urls.push(new.client_url());
        self.members.push(new);
        (self.len() - 1, added.member.unwrap().id)
    }

    pub fn client(&self, n: usize) -> Client {
        let client = Client::at(&self.urls[n]);
        if self.has_auth {
            wait_until("root logs in", || client.as_user("root", PASSWORD).ok())
        } else {
            client
        }
    }

    pub fn status(&self, n: usize) -> StatusResponse {
        let client = self.client(n);
        client.answer(client.maintenance().status(StatusRequest {}))
    }

    pub fn id(&self, n: usize) -> u64 {
        self.status(n).header.unwrap().member_id
    }

    /// Waits until one of these members leads, and the others know it.
    pub fn leader_among(&self, members: &[usize]) -> usize {
        wait_until("the members agree on a leader", || {
            let statuses: Vec<_> = members.iter().map(|&n| self.status(n)).collect();
            let leader =
                statuses.iter().position(|status| status.header.unwrap().member_id == status.leader)?;
            statuses.iter().all(|status| status.leader == statuses[leader].leader).then_some(members[leader])
        })
    }

    pub fn leader(&self) -> usize {
        self.leader_among(&self.all())
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.len()).collect()
    }

    pub fn make_leader(&self, n: usize) {
        self.make_leader_among(n, &self.all());
    }

    /// Transfers the leadership to member `n`. Only `members` need to be running.
    pub fn make_leader_among(&self, n: usize, members: &[usize]) {
        wait_until("the lead has moved", || {
            let leader = self.leader_among(members);
            let client = self.client(leader);
            if leader != n {
                _ = client.attempt(
                    PATIENCE,
                    client.maintenance().move_leader(MoveLeaderRequest { target_id: self.id(n) }),
                );
            }
            (leader == n).then_some(())
        });
    }

    /// Makes `count` puts through member `n`, and retries each until it is answered. Returns the last
    /// revision.
    pub fn write(&self, n: usize, count: usize) -> i64 {
        let client = self.client(n);
        let mut revisions = Vec::new();
        for number in 0..count {
            let request = put(&format!("key{}", number % 7), "v");
            let written = wait_until("a put is answered", || {
                client.attempt(PATIENCE, client.kv().put(request.clone())).ok()
            });
            revisions.push(written.header.unwrap().revision);
        }
        revisions.into_iter().max().unwrap()
    }

    /// Makes one more write, and checks that these members have the same hash at its revision. None may have
    /// come by it through healing from a divergence, unless the test has taken the evidence of that away.
    #[track_caller]
    pub fn assert_equal_hashes(&self, members: &[usize]) {
        let revision = self.write(members[0], 1);
        let hash = |&n: &usize| {
            let client = self.client(n);
            let hashed = wait_until("the member has caught up", || {
                client.attempt(PATIENCE, client.maintenance().hash_kv(HashKvRequest { revision })).ok()
            });
            (hashed.hash, hashed.compact_revision)
        };
        let hashes: Vec<_> = members.iter().map(hash).collect();
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "at revision {revision}: {hashes:?}");
        for &n in members {
            let kept = self[n].kept_dbs();
            assert!(!kept.iter().any(|name| name.starts_with("db.diverged-")), "member {n} keeps {kept:?}");
        }
    }

    /// Waits until member `n` reports these minor versions for itself and for the cluster.
    pub fn wait_for_version(&self, n: usize, server: &str, cluster: &str) {
        let expected = (format!("\"etcdserver\":\"{server}."), format!("\"etcdcluster\":\"{cluster}.0\""));
        let address = self.urls[n].trim_start_matches("http://").parse().unwrap();
        wait_until(&format!("member {n} says {expected:?}"), || {
            http_get(address, "/version")
                .ok()
                .filter(|(_, body)| body.contains(&expected.0) && body.contains(&expected.1))
        });
    }

    /// Turns auth on, with the users `root` and `app`. The latter may use the keys that begin with `app`.
    pub fn enable_auth(&mut self) {
        const READ_WRITE: i32 = 2;
        let client = self.client(0);
        for name in ["root", "app"] {
            client.answer(client.auth().role_add(AuthRoleAddRequest { name: name.into() }));
            add_user(&client, name, PASSWORD);
        }
        let perm = Some(Permission { perm_type: READ_WRITE, key: "app".into(), range_end: "apq".into() });
        let grant = AuthRoleGrantPermissionRequest { name: "app".into(), perm };
        client.answer(client.auth().role_grant_permission(grant));
        client.answer(client.auth().auth_enable(AuthEnableRequest {}));
        self.has_auth = true;
    }

    /// Runs retcdctl against member `n`. Returns whether it succeeded, and all that it printed.
    pub fn retcdctl(&self, n: usize, line: &str) -> (bool, String) {
        let mut retcdctl = command(&program("retcdctl"));
        let output =
            retcdctl.arg(format!("--endpoints={}", self.urls[n])).args(line.split(' ')).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    /// Runs real etcdctl against member `n`. Returns its output, or its error text.
    pub fn ctl(&self, n: usize, line: &str) -> Result<String, String> {
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        etcdctl.arg(format!("--endpoints={}", self.urls[n]));
        if self.has_auth {
            etcdctl.arg("--user=root:secret");
        }
        outcome_of(etcdctl.args(line.split(' ')))
    }
}

/// Adds a user, and grants it the role of the same name.
pub fn add_user(client: &Client, name: &str, password: &str) {
    let user = AuthUserAddRequest {
        name: name.into(),
        password: password.into(),
        options: Some(Default::default()),
        ..Default::default()
    };
    client.answer(client.auth().user_add(user));
    let grant = AuthUserGrantRoleRequest { user: name.into(), role: name.into() };
    client.answer(client.auth().user_grant_role(grant));
}

/// The standard output of a command that succeeds, or the standard error of one that fails.
pub fn outcome_of(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

impl Deref for Cluster {
    type Target = Vec<Member>;

    fn deref(&self) -> &Vec<Member> {
        &self.members
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Vec<Member> {
        &mut self.members
    }
}
