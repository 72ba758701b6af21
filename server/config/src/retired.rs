//! The flags that etcd has dropped or renamed, and how retcd treats each. They are still accepted, so that
//! the settings of an older etcd start retcd.

use crate::Gate;

#[derive(Clone, Copy)]
pub(crate) enum RetiredFlag {
    Renamed(&'static str),
    Gate(Gate),
    /// `--debug`, which is a log level.
    Debug,
    /// Asks for the v2 API, unless it is off.
    V2Api {
        is_switch: bool,
    },
    /// Asks to be a proxy of the v2 API in place of a member, unless it is off.
    V2Proxy,
    Ignored {
        is_switch: bool,
    },
}

pub(crate) fn all() -> impl Iterator<Item = (&'static str, RetiredFlag)> {
    let promoted =
        PROMOTED.iter().map(|old| (*old, RetiredFlag::Renamed(old.trim_start_matches("experimental-"))));
    let switches = IGNORED_SWITCHES.iter().map(|old| (*old, RetiredFlag::Ignored { is_switch: true }));
    let values = IGNORED_VALUES.iter().map(|old| (*old, RetiredFlag::Ignored { is_switch: false }));
    promoted.chain(OTHERS.iter().copied()).chain(values).chain(switches)
}

/// These have the same name today, without `experimental-`.
const PROMOTED: &[&str] = &[
    "experimental-backend-bbolt-freelist-type",
    "experimental-bootstrap-defrag-threshold-megabytes",
    "experimental-compact-hash-check-time",
    "experimental-compaction-batch-limit",
    "experimental-compaction-sleep-interval",
    "experimental-corrupt-check-time",
    "experimental-distributed-tracing-address",
    "experimental-distributed-tracing-instance-id",
    "experimental-distributed-tracing-sampling-rate",
    "experimental-distributed-tracing-service-name",
    "experimental-downgrade-check-time",
    "experimental-enable-distributed-tracing",
    "experimental-max-learners",
    "experimental-memory-mlock",
    "experimental-peer-skip-client-san-verification",
    "experimental-snapshot-catchup-entries",
    "experimental-warning-apply-duration",
    "experimental-warning-unary-request-duration",
    "experimental-watch-progress-notify-interval",
];

const OTHERS: &[(&str, RetiredFlag)] = &[
    ("experimental-compact-hash-check-enabled", RetiredFlag::Gate(Gate::CompactHashCheck)),
    ("experimental-enable-lease-checkpoint", RetiredFlag::Gate(Gate::LeaseCheckpoint)),
    ("experimental-enable-lease-checkpoint-persist", RetiredFlag::Gate(Gate::LeaseCheckpointPersist)),
    ("experimental-initial-corrupt-check", RetiredFlag::Gate(Gate::InitialCorruptCheck)),
    ("experimental-stop-grpc-service-on-defrag", RetiredFlag::Gate(Gate::StopGRPCServiceOnDefrag)),
    ("experimental-txn-mode-write-with-shared-buffer", RetiredFlag::Gate(Gate::TxnModeWriteWithSharedBuffer)),
    // This one is how a file had to spell the flag without the second dash in "catch-up".
    ("experimental-snapshot-catch-up-entries", RetiredFlag::Renamed("snapshot-catchup-entries")),
    ("log-output", RetiredFlag::Renamed("log-outputs")),
    ("debug", RetiredFlag::Debug),
    ("enable-v2", RetiredFlag::V2Api { is_switch: true }),
    ("experimental-enable-v2v3", RetiredFlag::V2Api { is_switch: false }),
    ("proxy", RetiredFlag::V2Proxy),
];

const IGNORED_VALUES: &[&str] = &[
    "log-package-levels",
    "proxy-dial-timeout",
    "proxy-failure-wait",
    "proxy-read-timeout",
    "proxy-refresh-interval",
    "proxy-write-timeout",
];

/// etcd reads these as switches, so a value must follow an `=`.
const IGNORED_SWITCHES: &[&str] = &[
    "cluster-active-size",
    "cluster-remove-delay",
    "cluster-sync-interval",
    "config",
    "force",
    "max-result-buffer",
    "max-retry-attempts",
    "next-cluster-version-compatible",
    "peer-election-timeout",
    "peer-heartbeat-interval",
    "retry-interval",
    "snapshot",
    "test.coverprofile",
    "test.outputdir",
    "v",
    "vv",
];
