//! Takes a cluster through a fixed series of events, from bootstrap to member removal, and collects its logs.
//! The same script runs on etcd and on retcd.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use retcd_testkit::tls::{self, Credential, Spec};
use retcd_testkit::{Member, Port, http, wait_until};
use serde_json::{Value, json};

pub const PASSWORD: &str = "open-sesame";
pub const VALUE: &str = "classified";
const SLOW_KEY: &str = "/registry/pods/slow\n\"";
const FLAGS: [&str; 3] = ["--snapshot-count=40", "--snapshot-catchup-entries=5", "--bcrypt-cost=4"];

struct Life {
    server: PathBuf,
    ca: Credential,
    /// Three founders, and one that joins later.
    members: Vec<Member>,
    /// What the runs that have ended have logged.
    logs: String,
}

/// Returns all that the members have logged.
pub fn run(server: &Path) -> String {
    let mut members = Member::cluster(3);
    members.push(Member::new());
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut life = Life { server: server.into(), ca, members, logs: String::new() };
    life.start();
    life.manage_accounts();
    life.make_a_slow_call();
    life.catch_up_by_snapshot();
    life.maintain();
    life.restart_under_an_alarm();
    life.move_and_lose_the_lead();
    let removed = life.change_members();
    life.refuse_peers(removed);
    for index in 0..3 {
        life.stop(index);
    }
    life.logs
}

impl Life {
    fn start(&mut self) {
        for member in &mut self.members {
            self.ca.equip(member);
            member.add_flags(&FLAGS);
        }
        for member in &mut self.members[..3] {
            member.spawn(&self.server, &[]);
        }
        for member in &mut self.members[..3] {
            member.wait_ready();
        }
        for member in &self.members[..3] {
            wait_until("the cluster has a version", || {
                let versions = member.send("GET /version", &[], "").json();
                (versions["etcdcluster"] == "3.7.0" && versions["storage"] == "3.7.0").then_some(())
            });
        }
    }

    fn manage_accounts(&self) {
        let member = &self.members[0];
        let permission = json!({"permType": "READ", "key": encoded("/app/"), "range_end": encoded("/app0")});
        for (path, request) in [
            ("user/add", json!({"name": "root", "password": PASSWORD})),
            ("user/grant", json!({"user": "root", "role": "root"})),
            ("user/add", json!({"name": "app", "password": "first"})),
            ("user/changepw", json!({"name": "app", "password": PASSWORD})),
            ("role/add", json!({"name": "reader"})),
            ("role/grant", json!({"name": "reader", "perm": permission})),
            ("user/grant", json!({"user": "app", "role": "reader"})),
            ("enable", json!({})),
        ] {
            answer(member, "", &format!("auth/{path}"), request);
        }
        let log_in =
            |name| answer(member, "", "auth/authenticate", json!({"name": name, "password": PASSWORD}));
        let [root, app] = ["root", "app"].map(|name| log_in(name)["token"].as_str().unwrap().to_owned());
        assert!(call(member, "", "auth/authenticate", json!({"name": "app", "password": "wrong"})).is_none());
        assert!(call(member, "expired.1", "kv/range", json!({"key": encoded("/app/a")})).is_none());
        assert!(call(member, &app, "kv/put", put("/app/denied")).is_none());
        for (path, request) in [
            (
                "role/revoke",
                json!({"role": "reader", "key": encoded("/app/"), "range_end": encoded("/app0")}),
            ),
            ("user/revoke", json!({"name": "app", "role": "reader"})),
            ("role/delete", json!({"role": "reader"})),
            ("user/delete", json!({"name": "app"})),
            ("disable", json!({})),
        ] {
            answer(member, &root, &format!("auth/{path}"), request);
        }
    }

    /// The followers pause for long enough to make a call slow, but not to cause an election.
    fn make_a_slow_call(&mut self) {
        let leader = self.leader();
        self.members[..3].swap(0, leader);
        let (leader, followers) = self.members[..3].split_first_mut().unwrap();
        for member in followers.iter_mut() {
            member.pause();
        }
        std::thread::scope(|scope| {
            scope.spawn(|| call(leader, "", "kv/put", put(SLOW_KEY)));
            scope.spawn(|| {
                call(
                    leader,
                    "",
                    "kv/range",
                    json!({"key": encoded("/registry/"), "range_end": encoded("/registry0")}),
                )
            });
            std::thread::sleep(Duration::from_millis(700));
            for member in followers.iter_mut() {
                member.resume();
            }
        });
    }

    fn catch_up_by_snapshot(&mut self) {
        let leader = self.leader();
        let behind = (leader + 1) % 3;
        self.stop(behind);
        for number in 0..150 {
            answer(&self.members[leader], "", "kv/put", put(&format!("/{number}")));
        }
        self.members[behind].start(&self.server, &[]);
    }

    fn maintain(&self) {
        let member = &self.members[0];
        answer(member, "", "kv/compaction", json!({"revision": 100, "physical": true}));
        answer(member, "", "maintenance/defragment", json!({}));
        assert!(member.send("POST /v3/maintenance/snapshot", &[], "{}").text().contains("blob"));
    }

    fn restart_under_an_alarm(&mut self) {
        let alarm = |action| json!({"action": action, "memberID": id(&self.members[0]), "alarm": "NOSPACE"});
        let [raise, disarm] = ["ACTIVATE", "DEACTIVATE"].map(alarm);
        answer(&self.members[1], "", "maintenance/alarm", raise);
        assert!(call(&self.members[1], "", "kv/put", put("/refused")).is_none());
        assert!(!self.members[1].is_healthy());
        self.stop(1);
        self.members[1].spawn(&self.server, &[]);
        self.members[1].wait_for_log("ready to serve client requests");
        answer(&self.members[0], "", "maintenance/alarm", disarm);
        self.members[1].wait_ready();
    }

    fn move_and_lose_the_lead(&mut self) {
        let leader = self.leader();
        let heir = (leader + 1) % 3;
        let request = json!({"targetID": id(&self.members[heir])});
        answer(&self.members[leader], "", "maintenance/transfer-leadership", request);

        let others = [leader, (leader + 2) % 3];
        for other in &others {
            self.members[*other].pause();
        }
        assert_eq!(self.members[heir].send("GET /health", &[], "").status, 503);
        wait_until("it has no leader", || status(&self.members[heir])["leader"].is_null().then_some(()));
        for other in &others {
            self.members[*other].resume();
        }

        let leader = self.leader();
        self.members[leader].kill();
        self.logs.push_str(&self.members[leader].log());
        self.members[(leader + 1) % 3].wait_ready();
        self.members[leader].start(&self.server, &[]);
    }

    /// Returns the id of the member that has joined and been removed.
    fn change_members(&mut self) -> u64 {
        let request = json!({"peerURLs": [self.members[3].peer_url()], "isLearner": true});
        let added = answer(&self.members[0], "", "cluster/member/add", request);
        let listed = self.members.iter().map(|member| format!("{}={}", member.name(), member.peer_url()));
        let listed = format!("--initial-cluster={}", Vec::from_iter(listed).join(","));
        for member in &self.members[..3] {
            answer(member, "", "cluster/member/list", json!({"linearizable": true}));
        }
        self.members[3].spawn(&self.server, &[&listed, "--initial-cluster-state=existing"]);
        self.members[3].wait_for_log("ready to serve client requests");

        let id = &added["member"]["ID"];
        let urls = [self.members[3].peer_url(), self.members[3].peer_url().replace("127.0.0.1", "localhost")];
        answer(&self.members[self.leader()], "", "cluster/member/promote", json!({"ID": id}));
        answer(&self.members[0], "", "cluster/member/update", json!({"ID": id, "peerURLs": urls}));
        answer(&self.members[0], "", "cluster/member/remove", json!({"ID": id}));
        self.members[3].wait_exit();
        self.logs.push_str(&self.members[3].log());
        id.as_str().unwrap().parse().unwrap()
    }

    /// Has a member refuse peers that have an unknown authority, mistake it for another member, are removed
    /// or unknown, or belong to another cluster.
    fn refuse_peers(&mut self, removed: u64) {
        let stranger = Credential::self_signed(&Spec::leaf("stranger"));
        let ask = |caller, target: &str, headers: &[&str]| {
            let connection = tls::connect(self.members[0].peer_address(), Some(caller))?;
            http::send(Box::new(connection), target, headers, "").map(|response| response.status)
        };
        assert!(ask(&stranger, "GET /version", &[]).is_err());

        let header = status(&self.members[1])["header"].clone();
        let [cluster, peer] =
            ["cluster_id", "member_id"].map(|id| header[id].as_str().unwrap().parse::<u64>().unwrap());
        let headers = [
            &*format!("X-Etcd-Cluster-ID: {cluster:x}"),
            "X-Server-Version: 3.7.0",
            "X-Min-Cluster-Version: 3.0.0",
            "X-Raft-To: 1",
        ];
        let trusted = self.ca.issue(&Spec::leaf("trusted"));
        for (caller, status) in [(peer, 412), (removed, 410), (1, 404)] {
            assert_eq!(
                ask(&trusted, &format!("GET /raft/stream/message/{caller:x}"), &headers).unwrap(),
                status
            );
        }
        assert!(ask(&trusted, "POST /raft", &headers).unwrap() >= 400);

        let mut foreigner = Member::new();
        self.ca.equip(&mut foreigner);
        let own = foreigner.peer_url();
        let live = self.members[0].peer_url();
        let closed = Port::reserve();
        let listed = format!("--initial-cluster=default={own},live={live},down=https://{}", closed.address());
        foreigner.spawn(&self.server, &[&listed]);
        foreigner.wait_for_log("prober detected unhealthy status");
        foreigner.wait_for_log(r#""error":"cluster ID mismatch""#);
        foreigner.kill();
        self.logs.push_str(&foreigner.log());
    }

    fn stop(&mut self, index: usize) {
        self.members[index].stop();
        self.logs.push_str(&self.members[index].log());
    }

    /// Waits until the founders agree on a leader, and returns its index.
    fn leader(&self) -> usize {
        wait_until("the founders have a leader", || {
            let statuses = Vec::from_iter(self.members[..3].iter().map(status));
            let leader =
                statuses.iter().position(|status| status["leader"] == status["header"]["member_id"])?;
            statuses.iter().all(|status| status["leader"] == statuses[leader]["leader"]).then_some(leader)
        })
    }
}

fn encoded(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

fn put(key: &str) -> Value {
    json!({"key": encoded(key), "value": encoded(VALUE)})
}

fn status(member: &Member) -> Value {
    answer(member, "", "maintenance/status", json!({}))
}

fn id(member: &Member) -> Value {
    status(member)["header"]["member_id"].clone()
}

/// `None` if the call is refused. An empty token is not sent.
fn call(member: &Member, token: &str, path: &str, request: Value) -> Option<Value> {
    let header = format!("Authorization: {token}");
    let headers: &[&str] = if token.is_empty() { &[] } else { &[&header] };
    let response = member.send(&format!("POST /v3/{path}"), headers, &request.to_string());
    (response.status == 200).then(|| response.json())
}

/// Repeats the call until it succeeds. A change of members is refused until the peers have been connected for a while.
fn answer(member: &Member, token: &str, path: &str, request: Value) -> Value {
    wait_until(path, || call(member, token, path, request.clone()))
}
