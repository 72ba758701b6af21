//! etcd's feature gates, with their stages and defaults, and the parser for `--feature-gates`.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::text::{did_you_mean, go_bool, items};

/// Alpha gates are off by default, beta gates on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GateStage {
    Alpha,
    Beta,
}

impl GateStage {
    /// As etcd's metrics spell it.
    pub fn name(self) -> &'static str {
        match self {
            GateStage::Alpha => "ALPHA",
            GateStage::Beta => "BETA",
        }
    }
}

impl std::fmt::Display for GateStage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

macro_rules! gates {
    ($($gate:ident: $stage:ident, $help:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Gate {
            $(#[doc = $help] $gate,)*
        }

        impl Gate {
            pub const ALL: [Gate; [$($help),*].len()] = [$(Gate::$gate),*];

            pub fn name(self) -> &'static str {
                match self { $(Gate::$gate => stringify!($gate),)* }
            }

            pub fn stage(self) -> GateStage {
                match self { $(Gate::$gate => GateStage::$stage,)* }
            }

            pub(crate) fn help(self) -> &'static str {
                match self { $(Gate::$gate => $help,)* }
            }
        }
    };
}

gates! {
    CompactHashCheck: Alpha, "Raise the CORRUPT alarm if the members' hashes of a compaction differ.";
    FastLeaseKeepAlive: Beta, "Renew a known lease without waiting for apply to catch up.";
    InitialCorruptCheck: Alpha, "Compare this member's hash with its peers' before serving.";
    LeaseCheckpoint: Alpha, "Log the time left on leases, so that an election does not renew them.";
    LeaseCheckpointPersist: Alpha, "Also store that time in the db. Needs LeaseCheckpoint.";
    PriorityRequest: Alpha, "No effect: the expiry of leases is always admitted.";
    SetMemberLocalAddr: Alpha, "Connect to peers from the advertised peer address.";
    StopGRPCServiceOnDefrag: Alpha, "Fail the gRPC health check during a defragmentation.";
    TxnModeWriteWithSharedBuffer: Beta, "No effect: transactions never copy a read buffer.";
}

/// The values given in `--feature-gates`. A gate's own entry takes precedence over `AllAlpha` and `AllBeta`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gates {
    named: BTreeMap<Gate, bool>,
    stages: BTreeMap<GateStage, bool>,
}

impl Gates {
    pub fn set(&mut self, gate: Gate, on: bool) {
        self.named.insert(gate, on);
    }

    /// Whether the gate was set by its own name.
    pub fn given(&self, gate: Gate) -> bool {
        self.named.contains_key(&gate)
    }

    /// Whether the gate is on, by its own entry, by that of its stage, or by default.
    pub(crate) fn is_on(&self, gate: Gate) -> bool {
        let given = self.named.get(&gate).or(self.stages.get(&gate.stage()));
        given.copied().unwrap_or(gate.stage() == GateStage::Beta)
    }

    pub(crate) fn extend(&mut self, later: Gates) {
        self.named.extend(later.named);
        self.stages.extend(later.stages);
    }
}

impl FromStr for Gates {
    type Err = String;

    fn from_str(text: &str) -> Result<Gates, String> {
        let mut gates = Gates::default();
        for entry in items(text) {
            let (name, on) =
                entry.split_once('=').ok_or_else(|| format!("write {entry}=true or {entry}=false"))?;
            let name = name.trim();
            let on = go_bool(on.trim())?;
            match (name, Gate::ALL.into_iter().find(|gate| gate.name() == name)) {
                (_, Some(gate)) => gates.named.insert(gate, on),
                ("AllAlpha", _) => gates.stages.insert(GateStage::Alpha, on),
                ("AllBeta", _) => gates.stages.insert(GateStage::Beta, on),
                _ => {
                    let hint = did_you_mean(name, Gate::ALL.map(|gate| gate.name().to_owned()));
                    return Err(format!("unrecognized feature gate: {name}{hint}"));
                }
            };
        }
        Ok(gates)
    }
}
