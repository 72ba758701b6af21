//! A cluster of one etcd release and retcd, with accounts, that takes requests as raw bytes.

use std::collections::HashMap;

use retcd_formats::etcdserverpb::*;
use retcd_formats::prefix_end;
use retcd_fuzz::requests::{PASSWORD, strings};
use retcd_interop::Client;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, server};
use retcd_testkit::wait_until;
use tonic::{Code, Status};

use super::buckets::assert_same_buckets;

pub const ROOT: &[u8] = b"root";
pub const NOBODY: &[u8] = b"";
const FLAGS: [&str; 2] = ["--strict-reconfig-check=false", "--max-txn-ops=1000"];

pub struct Mixed {
    pub cluster: Cluster,
    /// What each member runs, or `None` while it does not.
    pub programs: Vec<Option<&'static str>>,
    /// The name of the etcd release among the peers, such as `3.6.5` or `3.6`.
    pub release: &'static str,
    logins: HashMap<(usize, Vec<u8>), Client>,
}

impl Mixed {
    /// Auth is on. `app` may use the keys under `p0` to `p3`, and `guest` none.
    pub fn start(release: &'static str, programs: &[&'static str]) -> Mixed {
        let mut cluster = Cluster::unstarted(programs.len());
        let flags = |program| Mixed::flags(release, program);
        for (member, program) in cluster.iter_mut().zip(programs) {
            member.spawn(&server(program), &Vec::from_iter(flags(program).iter().map(String::as_str)));
        }
        for member in cluster.iter_mut() {
            member.wait_ready();
        }
        for n in cluster.all() {
            cluster.wait_for_version(n, &release[..3], &release[..3]);
        }
        let programs = programs.iter().copied().map(Some).collect();
        let mut mixed = Mixed { cluster, programs, release, logins: HashMap::new() };
        for user in [ROOT, b"app", b"guest"] {
            mixed.must(0, ROOT, "Auth/UserAdd", strings(&[(1, user), (2, PASSWORD.as_bytes())]));
        }
        mixed.must(0, ROOT, "Auth/RoleAdd", strings(&[(1, b"app")]));
        for path in ["p0", "p1", "p2", "p3"] {
            mixed.must(
                0,
                ROOT,
                "Auth/RoleGrantPermission",
                grant(b"app", 2, path.as_bytes(), &prefix_end(path.as_bytes())),
            );
        }
        for name in [ROOT, b"app"] {
            mixed.must(0, ROOT, "Auth/UserGrantRole", strings(&[(1, name), (2, name)]));
        }
        mixed.must(0, ROOT, "Auth/AuthEnable", Vec::new());
        mixed.logins.clear();
        mixed
    }

    pub fn running(&self) -> Vec<usize> {
        self.cluster.all().into_iter().filter(|&n| self.programs[n].is_some()).collect()
    }

    pub fn runs_etcd(&self, n: usize) -> bool {
        self.programs[n].is_some_and(|program| program != RETCD)
    }

    /// Sends a request to member `n` as `user`, or without a token if that user cannot log in. `method` is
    /// like `KV/Put`.
    pub fn call(&mut self, n: usize, user: &[u8], method: &str, request: Vec<u8>) -> Result<Vec<u8>, Status> {
        let client = self.client(n, user);
        let answer = client.call_encoded(method, request.clone(), PATIENCE);
        let blames_login = |status: &Status| {
            status.code() == Code::Unauthenticated || status.message().contains("user name is empty")
        };
        if user != NOBODY && answer.as_ref().is_err_and(blames_login) {
            self.logins.remove(&(n, user.to_vec()));
            return self.client(n, user).call_encoded(method, request, PATIENCE);
        }
        answer
    }

    /// Like [`Mixed::call`], for a request that must succeed.
    #[track_caller]
    pub fn must(&mut self, n: usize, user: &[u8], method: &str, request: Vec<u8>) -> Vec<u8> {
        self.call(n, user, method, request).unwrap()
    }

    /// Repeats a request as root until it succeeds, since it may meet an election.
    #[track_caller]
    pub fn insist<R: prost::Message + Default>(&mut self, method: &str, request: impl prost::Message) -> R {
        let answer = wait_until(method, || self.call(0, ROOT, method, request.encode_to_vec()).ok());
        R::decode(&*answer).unwrap()
    }

    pub fn set_alarm(&mut self, kind: AlarmType, action: alarm_request::AlarmAction) {
        let request = AlarmRequest { action: action.into(), member_id: 1, alarm: kind.into() };
        self.insist::<AlarmResponse>("Maintenance/Alarm", request);
    }

    pub fn disarm_alarms(&mut self) {
        let listed: AlarmResponse = self.insist("Maintenance/Alarm", AlarmRequest::default());
        for AlarmMember { member_id, alarm } in listed.alarms {
            let action = alarm_request::AlarmAction::Deactivate.into();
            self.insist::<AlarmResponse>("Maintenance/Alarm", AlarmRequest { action, member_id, alarm });
        }
    }

    /// Unlike [`Cluster::start`], this also works under an alarm, which fails the health check.
    pub fn start_member(&mut self, n: usize, program: &'static str) {
        let flags = Mixed::flags(self.release, program);
        self.cluster[n].spawn(&server(program), &Vec::from_iter(flags.iter().map(String::as_str)));
        self.cluster[n].wait_for_log("ready to serve client requests");
        self.programs[n] = Some(program);
        self.logins.retain(|(member, _), _| *member != n);
    }

    /// Adds a learner but does not start it. Returns its index and its id.
    pub fn add_learner(&mut self) -> (usize, u64) {
        self.insist::<AuthEnableResponse>("Auth/AuthEnable", AuthEnableRequest {});
        self.cluster.has_auth = true;
        self.programs.push(None);
        self.cluster.add(true)
    }

    #[track_caller]
    pub fn assert_same_buckets(&self) {
        assert_same_buckets(&Vec::from_iter(self.running().into_iter().map(|n| self.cluster[n].db())));
    }

    fn client(&mut self, n: usize, user: &[u8]) -> Client {
        let url = &self.cluster.urls[n];
        let log_in = || {
            let client = Client::at(url);
            let login = strings(&[(1, user), (2, PASSWORD.as_bytes())]);
            match client.call_encoded("Auth/Authenticate", login, PATIENCE) {
                Ok(answer) => client
                    .with_token(&<AuthenticateResponse as prost::Message>::decode(&*answer).unwrap().token),
                Err(_) => client,
            }
        };
        self.logins.entry((n, user.to_vec())).or_insert_with(log_in).clone()
    }

    fn flags(release: &str, program: &str) -> Vec<String> {
        let mut flags = Vec::from(FLAGS.map(String::from));
        if program == RETCD {
            flags.push(format!("--etcd-version={}", &release[..3]));
            // Healing would hide the very differences that these tests look for.
            flags.push("--self-heal=false".to_owned());
            // etcd 3.5 has no such flag, and retcd must not let in what it refuses.
            if release.starts_with("3.5") {
                flags.push("--max-learners=2".to_owned());
            }
        }
        flags
    }
}

/// `access` is 0 to read, 1 to write and 2 for both.
pub fn grant(role: &[u8], access: u8, key: &[u8], range_end: &[u8]) -> Vec<u8> {
    let permission = [&[8, access], &strings(&[(2, key), (3, range_end)])[..]].concat();
    strings(&[(1, role), (2, &permission)])
}
