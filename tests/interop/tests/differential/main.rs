//! The same random requests, valid and invalid, go to real etcd 3.7 and to retcd. Every answer and
//! every watch event must be equal but for ids, terms, tokens and clocks.

mod calls;
mod server;
mod watches;

use fastrand::Rng;
use retcd_formats::authpb::Permission;
use retcd_formats::etcdserverpb::{
    AuthRoleGrantPermissionRequest, CompactionRequest, HashKvRequest, PutRequest, RangeRequest,
};
use retcd_formats::v3electionpb::{
    CampaignRequest, LeaderKey, LeaderRequest, ProclaimRequest, ResignRequest,
};
use retcd_formats::v3lockpb::{LockRequest, UnlockRequest};
use retcd_testkit::{for_seeds, peer, program};
use serde_json::Value;

use self::calls::{Call, Generator};
use self::server::{Route, Server};
use self::watches::Watcher;

const CALLS_PER_ROUND: usize = 250;

/// etcd and retcd, which get the same calls.
struct Pair {
    servers: [Server; 2],
    revision: i64,
    successes: usize,
    errors: usize,
}

impl Pair {
    fn start(route: Route) -> Pair {
        let servers = [peer("3.7", "etcd"), program("retcd")].map(|program| Server::start(&program, route));
        Pair { servers, revision: 1, successes: 0, errors: 0 }
    }

    #[track_caller]
    fn call(&mut self, user: &str, call: &Call) -> Value {
        let [theirs, ours] = self.servers.each_mut().map(|server| server.call(user, call));
        assert!(theirs == ours, "as {user:?}: {call}\n etcd: {theirs}\nretcd: {ours}");
        let revision = theirs["header"]["revision"].as_str().and_then(|text| text.parse().ok());
        self.revision = self.revision.max(revision.unwrap_or(0));
        if theirs.get("code").is_some() {
            self.errors += 1;
        } else {
            self.successes += 1;
        }
        theirs
    }

    /// Undoes whatever random changes would make most later calls fail alike.
    fn restore_order(&mut self, with_auth: bool) {
        self.call("root", &calls::log_in("root"));
        for call in &calls::disarm() {
            self.call("root", call);
        }
        if with_auth {
            for call in &calls::set_up_accounts() {
                self.call("root", call);
            }
        }
    }

    fn round(&mut self, rng: &mut Rng, with_auth: bool) {
        self.restore_order(with_auth);
        let user = |rng: &mut Rng| if with_auth { calls::caller(rng) } else { "" };
        let watcher = user(rng);
        let mut watchers = self.servers.each_ref().map(|server| Watcher::open(server, watcher));
        for _ in 0..CALLS_PER_ROUND {
            let mut generator = Generator { rng, revision: self.revision, with_auth };
            if generator.rng.u8(..25) == 0 {
                let create = generator.watch();
                for watcher in &mut watchers {
                    watcher.create(create.clone());
                }
            } else {
                let call = generator.call();
                self.call(user(rng), &call);
            }
        }

        // Every watch gets past its start, and is read to its end before the compaction.
        self.restore_order(with_auth);
        for _ in 0..calls::FUTURE_REVISIONS_MAX {
            self.call("root", &Call::new("Put", PutRequest { key: "a".into(), ..Default::default() }));
        }
        let [theirs, ours] = watchers.map(|watcher| watcher.finish(self.revision));
        assert_eq!(ours, theirs, "retcd's watches (left) differ from etcd's (right)");
        let revision = self.revision - rng.i64(-2..150);
        self.call("root", &Call::new("Compact", CompactionRequest { revision, physical: true }));
        let hashed = self.call("root", &Call::new("HashKV", HashKvRequest { revision: 0 }));
        assert!(hashed["hash"].is_u64(), "{hashed}");
    }
}

fn compare(route: Route, with_auth: bool, seeds: u64, rounds: usize) {
    for_seeds(seeds, |rng| {
        let mut pair = Pair::start(route);
        for _ in 0..rounds {
            pair.round(rng, with_auth);
        }
        let successes = pair.successes;
        let errors = pair.errors;
        assert!(successes + errors > rounds * CALLS_PER_ROUND * 9 / 10);
        assert!(successes > errors / 2 && errors > successes / 20, "{successes} successes, {errors} errors");
    });
}

// These four compare some 28,000 answers each.
#[test]
fn grpc() {
    compare(Route::Grpc, false, 4, 28);
}

#[test]
fn grpc_with_auth() {
    compare(Route::Grpc, true, 4, 28);
}

#[test]
fn gateway() {
    compare(Route::Gateway, false, 4, 28);
}

#[test]
fn gateway_with_auth() {
    compare(Route::Gateway, true, 4, 28);
}

#[test]
fn a_quick_differential_slice() {
    compare(Route::Grpc, true, 1, 6);
    compare(Route::Gateway, false, 1, 4);
}

#[test]
fn ranges_are_authorized_alike_under_many_grants() {
    for_seeds(10, |rng| {
        let mut pair = Pair::start(Route::Grpc);
        pair.restore_order(true);
        let random_key = |rng: &mut Rng| bytes::Bytes::from(vec![rng.u8(b'd'..b'z')]);
        for _ in 0..12 {
            let key = random_key(rng);
            let range_end = if rng.bool() { random_key(rng) } else { Default::default() };
            let perm = Some(Permission { perm_type: 0, key, range_end });
            pair.call(
                "root",
                &Call::new(
                    "RoleGrantPermission",
                    AuthRoleGrantPermissionRequest { name: "ann".into(), perm },
                ),
            );
            for _ in 0..40 {
                let [key, range_end] = [(); 2].map(|()| vec![rng.u8(b'a'..=b'z')].into());
                pair.call("ann", &Call::new("Range", RangeRequest { key, range_end, ..Default::default() }));
            }
        }
    });
}

#[test]
fn locks_and_elections() {
    for route in [Route::Grpc, Route::Gateway] {
        let mut pair = Pair::start(route);
        let mut call = |call: Call| pair.call("", &call);
        call(calls::grant(0x1f, 3600));
        for lease in [0x1f, 0x1f, 77] {
            call(Call::new("Lock", LockRequest { name: "l".into(), lease }));
        }
        for key in ["l/1f", "l/1f", ""] {
            call(Call::new("Unlock", UnlockRequest { key: key.into() }));
        }
        let leader = || Call::new("Leader", LeaderRequest { name: "e".into() });
        call(leader());
        let campaign = |value: &'static str| {
            Call::new("Campaign", CampaignRequest { name: "e".into(), lease: 0x1f, value: value.into() })
        };
        let rev: i64 = call(campaign("one"))["leader"]["rev"].as_str().unwrap().parse().unwrap();
        call(campaign("two"));
        for rev in [None, Some(rev + 1), Some(rev), Some(rev)] {
            let key = rev.map(|rev| LeaderKey { name: "e".into(), key: "e/1f".into(), rev, lease: 0x1f });
            call(Call::new("Proclaim", ProclaimRequest { leader: key.clone(), value: "three".into() }));
            call(leader());
            call(Call::new("Resign", ResignRequest { leader: key }));
        }
    }
}
