//! Shows that a data dir can pass from etcd to retcd and back, after a stop or a kill, with no change in what
//! clients see.

use std::path::Path;
use std::process::ExitStatus;

use fastrand::Rng;
use retcd_formats::etcdserverpb::PutRequest;
use retcd_interop::{Client, Served, output_of, start, write_randomly};
use retcd_testkit::{Member, command, for_seeds, peer, program, wait_until};

const WRITES: usize = 120;
const SNAPSHOTS: &[&str] = &["--snapshot-count=25"];

retcd_testkit::for_each_version!(
    through_a_stop,
    through_a_kill,
    through_a_stop_with_raft_snapshots,
    through_a_kill_with_raft_snapshots,
    from_a_stopped_retcd_that_began_empty,
    from_a_killed_retcd_that_began_empty,
    with_accounts_that_retcd_made,
);

type EndProcess = fn(&mut Member) -> ExitStatus;

fn with_accounts_that_retcd_made(version: &str) {
    let mut member = Member::new();
    start(
        &mut member,
        &program("retcd"),
        version,
        &["--bcrypt-cost=4", &format!("--etcd-version={version}")],
    );
    for line in [
        "user add root:one",
        "user add app:two",
        "role add app",
        "role grant-permission app write mine",
        "user grant-role app app",
        "auth enable",
    ] {
        output_of(
            command(&peer("3.7", "etcdctl"))
                .arg(format!("--endpoints={}", member.client_url()))
                .args(line.split(' ')),
        );
    }
    member.kill();
    member.spawn(&peer(version, "etcd"), &[]);
    let client = Client::of(&member);
    let app = wait_until("etcd takes the password", || client.as_user("app", "two").ok());
    let write = |key: &'static str| {
        app.wait(app.kv().put(PutRequest { key: key.into(), ..Default::default() })).is_ok()
    };
    assert_eq!((write("mine"), write("other")), (true, false));
    assert!(client.as_user("app", "one").is_err());
    assert_eq!(client.as_user("root", "one").unwrap().everything(0).unwrap().count, 1);
}

fn through_a_stop(version: &str) {
    there_and_back(version, Member::stop, &[]);
}

fn through_a_kill(version: &str) {
    there_and_back(version, Member::kill, &[]);
}

fn through_a_stop_with_raft_snapshots(version: &str) {
    there_and_back(version, Member::stop, SNAPSHOTS);
}

fn through_a_kill_with_raft_snapshots(version: &str) {
    there_and_back(version, Member::kill, SNAPSHOTS);
}

fn from_a_stopped_retcd_that_began_empty(version: &str) {
    from_empty(version, Member::stop);
}

fn from_a_killed_retcd_that_began_empty(version: &str) {
    from_empty(version, Member::kill);
}

fn there_and_back(version: &str, end_retcd: EndProcess, flags: &[&str]) {
    let etcd = peer(version, "etcd");
    let retcd = program("retcd");
    for_seeds(1, |rng| {
        let mut relay = Relay::new(version);
        relay.turn("etcd's first turn", &etcd, flags, Member::kill, rng);
        assert_eq!(relay.has_raft_snapshot(), !flags.is_empty());
        relay.turn("retcd's turn", &retcd, flags, end_retcd, rng);
        relay.check_db();
        relay.turn("etcd's second turn", &etcd, flags, Member::stop, rng);
        relay.turn("retcd's second turn", &retcd, flags, end_retcd, rng);
    });
}

fn from_empty(version: &str, end_retcd: EndProcess) {
    let acting_as = format!("--etcd-version={version}");
    let flags = if version == "3.7" { Vec::new() } else { vec![acting_as.as_str()] };
    for_seeds(1, |rng| {
        let mut relay = Relay::new(version);
        relay.turn("retcd's turn", &program("retcd"), &flags, end_retcd, rng);
        relay.check_db();
        relay.turn("etcd's turn", &peer(version, "etcd"), &[], Member::kill, rng);
    });
}

/// One dir on which programs take turns, and a twin that gets the same writes but only ever runs etcd.
struct Relay<'a> {
    version: &'a str,
    member: Member,
    twin: Member,
    left_behind: Option<Served>,
}

impl Relay<'_> {
    fn new(version: &str) -> Relay<'_> {
        let mut twin = Member::new();
        start(&mut twin, &peer(version, "etcd"), version, &[]);
        Relay { version, member: Member::new(), twin, left_behind: None }
    }

    fn turn(&mut self, name: &str, program: &Path, flags: &[&str], end: EndProcess, rng: &mut Rng) {
        start(&mut self.member, program, self.version, flags);
        if let Some(left_behind) = &self.left_behind {
            Served::by(&self.member).assert_same(left_behind, &format!("at the start of {name}"));
        }
        let seed = rng.u64(..);
        for member in [&self.twin, &self.member] {
            write_randomly(&Client::of(member), &mut Rng::with_seed(seed), WRITES);
        }
        let served = Served::by(&self.member);
        served.assert_same_data(&Served::by(&self.twin), &format!("in {name}, against the twin"));

        // The last writes come just before the end, so that a kill finds them only in the log.
        let put_last = |member| put_a_few(&Client::of(member), name);
        put_last(&self.twin);
        self.left_behind = Some(Served::by(&self.twin).with_members_of(served));
        put_last(&self.member);
        end(&mut self.member);
    }

    fn has_raft_snapshot(&self) -> bool {
        let mut files = self.member.data_dir().join("member/snap").read_dir().unwrap();
        files.any(|file| file.unwrap().path().extension().is_some_and(|extension| extension == "snap"))
    }

    fn check_db(&self) {
        assert_eq!(output_of(command(&peer("3.7", "bbolt")).arg("check").arg(self.member.db())), "OK\n");
    }
}

fn put_a_few(client: &Client, value: &str) {
    for number in 0..5 {
        let key = format!("/last/{number}").into();
        let value = value.to_owned().into();
        client.answer(client.kv().put(PutRequest { key, value, ..Default::default() }));
    }
}
