//! The calls that a client could make on the etcd that is being replaced, and that retcd refuses.
//!
//! retcd checks permissions as the newest etcd does. Older patch releases checked less.

use retcd_formats::{EtcdVersion, Release};

use super::PreflightReport;

const TOPIC: &str = "clients";
/// The value in `since` for a version of which no release has the check.
const NEVER: u32 = u32::MAX;

/// A check on some calls that etcd has gained in a patch release.
struct CallCheck {
    calls: &'static str,
    need: Requires,
    /// The first patch release that has it, of 3.4, 3.5, 3.6 and 3.7.
    since: [u32; 4],
}

/// What a check requires of a call.
#[derive(Clone, Copy, PartialEq)]
enum Requires {
    Login,
    Root,
    Permission,
    /// Unlike the others, this applies with auth off too.
    ValidRequest,
}

const CHECKS: [CallCheck; 15] = [
    CallCheck { calls: "MemberList", need: Requires::Login, since: [42, 28, 9, 0] },
    CallCheck {
        calls: "LeaseGrant, LeaseRevoke, LeaseKeepAlive, LeaseTimeToLive, LeaseLeases",
        need: Requires::Login,
        since: [42, 28, 9, 0],
    },
    CallCheck { calls: "Alarm (to list alarms)", need: Requires::Login, since: [42, 28, 9, 0] },
    CallCheck { calls: "Status", need: Requires::Login, since: [42, 28, 0, 0] },
    CallCheck { calls: "Compact", need: Requires::Root, since: [42, 28, 9, 0] },
    CallCheck { calls: "Alarm (to raise or disarm one)", need: Requires::Root, since: [42, 28, 9, 0] },
    CallCheck { calls: "MoveLeader", need: Requires::Root, since: [42, 28, 0, 0] },
    // etcd 3.4 lacks this call.
    CallCheck { calls: "Downgrade", need: Requires::Root, since: [0, 28, 0, 0] },
    CallCheck {
        calls: "LeaseTimeToLive (with the lease's keys)",
        need: Requires::Permission,
        since: [26, 9, 0, 0],
    },
    CallCheck { calls: "LeaseKeepAlive, LeaseLeases", need: Requires::Permission, since: [42, 28, 9, 0] },
    CallCheck { calls: "Txn (in a nested one)", need: Requires::Permission, since: [42, 28, 9, 0] },
    CallCheck { calls: "Txn (a put's prev_kv or lease)", need: Requires::Permission, since: [44, 30, 11, 0] },
    CallCheck {
        calls: "Watch (from a key to the end)",
        need: Requires::Permission,
        since: [NEVER, 33, 14, 1],
    },
    CallCheck {
        calls: "Watch (from a negative revision)",
        need: Requires::ValidRequest,
        since: [38, 24, 6, 0],
    },
    CallCheck {
        calls: "RoleGrantPermission (of an empty range)",
        need: Requires::ValidRequest,
        since: [25, 8, 0, 0],
    },
];

/// Warns of the calls that the old etcd allows and retcd refuses. `running` is the release that answers as
/// this member. Without one, only the cluster's version is known.
pub fn check(running: Option<Release>, cluster: EtcdVersion, has_auth: bool, report: &mut PreflightReport) {
    let version = running.and_then(|release| EtcdVersion::of(release.version)).unwrap_or(cluster);
    let column =
        EtcdVersion::ALL.iter().position(|known| *known == version).expect("all versions are listed");
    let old = running.unwrap_or(version.release(0));
    // etcd 3.3 has no check that the first release of 3.4 lacks.
    let patch = if old.version == version.version() { old.patch } else { 0 };
    let subject = match running {
        Some(release) => format!("etcd {release} allows"),
        None => format!("the member is not running to give its exact version, but etcd {old} allows"),
    };
    let mut has_lost_calls = false;
    for (need, condition) in [
        (Requires::Login, " without a login"),
        (Requires::Root, " without the role root"),
        (Requires::Permission, " without permission for the keys"),
        (Requires::ValidRequest, ""),
    ] {
        if !has_auth && need != Requires::ValidRequest {
            continue;
        }
        let lost = CHECKS.iter().filter(|check| check.need == need && patch < check.since[column]);
        let calls = Vec::from_iter(lost.map(|check| check.calls)).join(", ");
        if !calls.is_empty() {
            has_lost_calls = true;
            report.warn(TOPIC, format_args!("{subject} these{condition}, and retcd does not: {calls}"));
        }
    }
    if !has_lost_calls {
        report.pass(TOPIC, format_args!("retcd permits each call that etcd {old} permits"));
    }
}
