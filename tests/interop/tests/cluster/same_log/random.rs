//! Random requests, also odd and forbidden ones, through every member, amid alarms, restarts and changes of
//! members.

use fastrand::Rng;
use prost::Message;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::*;
use retcd_fuzz::requests::{Choices, GeneratedRequest, PASSWORD, ROLES, RequestGenerator, USERS, strings};
use retcd_interop::cluster::{RETCD, put};
use retcd_testkit::for_seeds;
use tonic::Code;

use super::mixed::{Mixed, NOBODY, ROOT, grant};

const ROUNDS: usize = 6;
const REQUESTS_PER_ROUND: usize = 150;
const GRANTS_PER_ROUND: usize = 12;
const ALARM_CHANGES_PER_ROUND: usize = 6;
const TENANT_PUTS_PER_ROUND: usize = 8;
const TENANT: &[u8] = b"tenant";
const SHARED_LEASE: i64 = 77;
/// The number of the founder that runs retcd in every run.
const ALWAYS_RETCD: usize = 2;

macro_rules! for_each_release {
    ($($module:ident = $release:literal),*) => {$(
        mod $module {
            /// With one etcd member, retcd must follow it even where a second etcd member would not.
            #[test]
            fn one_etcd_member() {
                super::run($release, false);
            }

            #[test]
            fn several_etcd_members() {
                super::run($release, true);
            }
        }
    )*};
}
for_each_release!(
    v3_5_21 = "3.5.21",
    v3_5 = "3.5",
    v3_6_5 = "3.6.5",
    v3_6 = "3.6",
    v3_7_0 = "3.7.0",
    v3_7 = "3.7"
);

struct RandomRun<'a> {
    mixed: Mixed,
    rng: &'a mut Rng,
    /// With several etcd members, the run avoids the requests that they would apply differently from each
    /// other.
    has_several_etcd_members: bool,
    revision: i64,
    answered: usize,
    denied: usize,
}

fn run(release: &'static str, has_several_etcd_members: bool) {
    for_seeds(1, |rng| {
        let second = if has_several_etcd_members { release } else { RETCD };
        let mut mixed = Mixed::start(release, &[release, second, RETCD]);
        add_tenant(&mut mixed);
        let mut run = RandomRun { mixed, rng, has_several_etcd_members, revision: 1, answered: 0, denied: 0 };
        for round in 0..ROUNDS {
            run.send_requests();
            // A restart or a snapshot could hide a difference.
            run.mixed.assert_same_buckets();
            if round % 3 == 1 {
                run.add_change_and_remove_a_learner();
            } else {
                let n = run.rng.usize(..3);
                run.restart_member(n);
            }
            run.mixed.assert_same_buckets();
        }
        let RandomRun { revision, answered, denied, .. } = run;
        println!("revision {revision}; {answered} requests were answered, and {denied} denied");
        assert!(revision > 10 && answered > 100 && denied > 20, "the run has shown too little");
    });
}

/// No random request changes this account. It may read and write the key `own`, and only write `blind`.
fn add_tenant(mixed: &mut Mixed) {
    mixed.must(0, ROOT, "Auth/UserAdd", strings(&[(1, TENANT), (2, PASSWORD.as_bytes())]));
    mixed.must(0, ROOT, "Auth/RoleAdd", strings(&[(1, TENANT)]));
    mixed.must(0, ROOT, "Auth/RoleGrantPermission", grant(TENANT, 2, b"own", b""));
    mixed.must(0, ROOT, "Auth/RoleGrantPermission", grant(TENANT, 1, b"blind", b""));
    mixed.must(0, ROOT, "Auth/UserGrantRole", strings(&[(1, TENANT), (2, TENANT)]));
}

impl RandomRun<'_> {
    /// Sends transactions that can be forbidden only by their lease or their `prev_kv`. Other random ones are
    /// nearly always forbidden for some plainer reason too.
    fn send_nearly_allowed_puts(&mut self) {
        let lease = LeaseGrantRequest { id: SHARED_LEASE, ttl: 3600 };
        _ = self.mixed.call(0, ROOT, "Lease/LeaseGrant", lease.encode_to_vec());
        let foreign = PutRequest { lease: SHARED_LEASE, ..put("foreign", "v") };
        _ = self.mixed.call(0, ROOT, "KV/Put", foreign.encode_to_vec());
        for _ in 0..TENANT_PUTS_PER_ROUND {
            let key = if self.rng.bool() { "own" } else { "blind" };
            let lease = if self.rng.bool() { SHARED_LEASE } else { 0 };
            let put = PutRequest { lease, prev_kv: self.rng.bool(), ..put(key, "v") };
            let success = vec![RequestOp { request: Some(request_op::Request::RequestPut(put)) }];
            let txn = TxnRequest { success, ..Default::default() };
            let through = self.any_member();
            _ = self.mixed.call(through, TENANT, "KV/Txn", txn.encode_to_vec());
        }
    }

    /// Raises and clears both kinds of alarm in any order, with writes in between. Among the other random
    /// requests, two kinds seldom overlap.
    fn write_amid_alarms(&mut self) {
        for _ in 0..ALARM_CHANGES_PER_ROUND {
            let kind = if self.rng.bool() { AlarmType::Nospace } else { AlarmType::Corrupt };
            let action = if self.rng.u8(..3) == 0 { AlarmAction::Deactivate } else { AlarmAction::Activate };
            let alarm = AlarmRequest { action: action.into(), member_id: 1, alarm: kind.into() };
            _ = self.mixed.call(0, ROOT, "Maintenance/Alarm", alarm.encode_to_vec());
            let through = self.any_member();
            _ = self.mixed.call(through, ROOT, "KV/DeleteRange", strings(&[(1, b"foreign")]));
            _ = self.mixed.call(through, ROOT, "KV/Put", put("foreign", "v").encode_to_vec());
        }
        self.mixed.disarm_alarms();
    }

    fn send_requests(&mut self) {
        self.write_amid_alarms();
        self.send_nearly_allowed_puts();
        let role = ROLES[self.rng.usize(..2)];
        for _ in 0..GRANTS_PER_ROUND {
            self.send(ROOT, |requests| requests.grant(role));
        }
        for _ in 0..REQUESTS_PER_ROUND {
            let user =
                [ROOT, ROOT, ROOT, USERS[0], USERS[0], USERS[1], USERS[2], NOBODY][self.rng.usize(..8)];
            self.send(user, |requests| requests.any());
            // Under CORRUPT next to nothing is applied, so alarms must not last.
            if self.rng.u8(..40) == 0 {
                self.mixed.disarm_alarms();
            }
        }
    }

    fn send(&mut self, user: &[u8], make: impl FnOnce(&mut RequestGenerator<'_>) -> GeneratedRequest) {
        let n = self.any_member();
        let choices = Vec::from_iter(std::iter::repeat_with(|| self.rng.u8(..)).take(400));
        let splits_etcd =
            self.has_several_etcd_members && self.mixed.runs_etcd(n) && self.mixed.release < "3.7";
        let request = make(&mut RequestGenerator {
            choices: Choices(&choices),
            revision: self.revision,
            has_top_level_ranges: !splits_etcd,
        });
        match self.mixed.call(n, user, request.method, request.encoded) {
            Ok(answer) => {
                self.answered += 1;
                // Every response begins with a header, and this one has nothing else.
                let header = CompactionResponse::decode(&*answer).unwrap().header.unwrap_or_default();
                self.revision = self.revision.max(header.revision);
            }
            Err(status) => self.denied += usize::from(status.code() == Code::PermissionDenied),
        }
    }

    fn restart_member(&mut self, n: usize) {
        let program = self.mixed.programs[n].expect("the founders always run");
        if self.mixed.runs_etcd(n) && self.has_several_etcd_members {
            // An etcd 3.5 member that restarts under an alarm applies entries unlike those that have not.
            self.mixed.disarm_alarms();
        }
        // After a kill, etcd applies its last transactions again, as if another member had proposed them.
        if self.mixed.runs_etcd(n) || self.rng.bool() {
            self.mixed.cluster[n].stop();
        } else {
            self.mixed.cluster[n].kill();
        }
        self.mixed.start_member(n, program);
        self.mixed.insist::<AlarmResponse>("Maintenance/Alarm", AlarmRequest::default());
    }

    fn add_change_and_remove_a_learner(&mut self) {
        // A member that is sent a snapshot cannot know the order in which the alarms were raised.
        self.mixed.disarm_alarms();
        let (n, id) = self.mixed.add_learner();
        let program =
            if self.has_several_etcd_members && self.rng.bool() { self.mixed.release } else { RETCD };
        self.mixed.start_member(n, program);

        let peer_ur_ls = vec![self.mixed.cluster[n].peer_url()];
        let update = MemberUpdateRequest { id, peer_ur_ls: peer_ur_ls.clone() }.encode_to_vec();
        let mut changes = vec![
            ("Cluster/MemberUpdate", update.clone()),
            ("Cluster/MemberUpdate", update.clone()),
            ("Cluster/MemberUpdate", update),
            ("Cluster/MemberUpdate", MemberUpdateRequest { id: 0, peer_ur_ls }.encode_to_vec()),
            ("Cluster/MemberRemove", MemberRemoveRequest { id: 0 }.encode_to_vec()),
            ("Cluster/MemberPromote", MemberPromoteRequest { id }.encode_to_vec()),
        ];
        // A second learner, which must not be started, and which every member or none must take.
        let unused_url = self.mixed.cluster[n].client_url();
        let add = MemberAddRequest { peer_ur_ls: vec![unused_url], is_learner: true };
        changes.push(("Cluster/MemberAdd", add.encode_to_vec()));
        self.rng.shuffle(&mut changes);
        let position_of = |wanted| changes.iter().position(|(method, _)| *method == wanted);
        let updates_first = position_of("Cluster/MemberUpdate") < position_of("Cluster/MemberPromote");
        for (method, request) in changes {
            let through = self.rng.usize(..3);
            _ = self.mixed.call(through, ROOT, method, request);
        }
        self.mixed.assert_same_buckets();
        // etcd 3.6 replays an update with the member's later role, and then refuses the promotion.
        let spares_etcd = updates_first && self.mixed.release == "3.6";
        let restarted = if spares_etcd { ALWAYS_RETCD } else { self.rng.usize(..3) };
        self.restart_member(restarted);
        self.send_requests();
        self.mixed.assert_same_buckets();

        let listed: MemberListResponse =
            self.mixed.insist("Cluster/MemberList", MemberListRequest::default());
        for member in listed.members.iter().filter(|member| !["m0", "m1", "m2"].contains(&&*member.name)) {
            let remove = MemberRemoveRequest { id: member.id }.encode_to_vec();
            retcd_testkit::wait_until("the member is removed", || {
                let outcome = self.mixed.call(0, ROOT, "Cluster/MemberRemove", remove.clone());
                (outcome.is_ok() || outcome.is_err_and(|status| status.code() == Code::NotFound))
                    .then_some(())
            });
        }
        self.mixed.programs[n] = None;
    }

    fn any_member(&mut self) -> usize {
        let running = self.mixed.running();
        running[self.rng.usize(..running.len())]
    }
}
