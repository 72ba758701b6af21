//! The commands of a script. After each, the cluster runs until nothing more can happen without time passing.
//! A call that has not ended by then is shown as waiting, and its answer is shown when it comes.

use std::error::Error;
use std::time::Duration;

use retcd_core::{Quota, StageName, StageSettings};
use retcd_formats::EtcdVersion;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::{RangeRequest, WatchCreateRequest};

use crate::calls;
use crate::cluster::ScriptedCluster;

/// A call goes to member 1, unless `at` names another.
#[derive(goldenscript::Command)]
pub enum ScriptCommand {
    /// Founds a cluster whose member 1 leads.
    Start {
        members: u64,
        /// The cluster acts as etcd 3.5, and not as the newest version.
        #[arg(key, optional)]
        as_3_5: bool,
        #[arg(key)]
        snapshot_entries: Option<u64>,
        #[arg(key)]
        checkpoint_secs: Option<u64>,
        #[arg(key)]
        quota_bytes: Option<u64>,
        /// Writes count on a defragmentation when free pages crowd the quota. The script must make it.
        #[arg(key, optional)]
        auto_defrag: bool,
    },
    Put {
        key: String,
        value: String,
        #[arg(key, optional)]
        lease: i64,
        /// The value is repeated this many times.
        #[arg(key)]
        repeat: Option<usize>,
        #[arg(key)]
        at: Option<u64>,
    },
    /// A transaction that puts the value if the key was last changed at `mod_revision`, and otherwise reads it.
    PutIf {
        key: String,
        mod_revision: i64,
        value: String,
    },
    /// The same, if the key has the value `expected`.
    PutIfValue {
        key: String,
        expected: String,
        value: String,
    },
    Delete {
        key: String,
        end: Option<String>,
    },
    Get {
        key: String,
        end: Option<String>,
        #[arg(key, optional)]
        rev: i64,
        #[arg(key, optional)]
        limit: i64,
        #[arg(key, optional)]
        serializable: bool,
        #[arg(key)]
        at: Option<u64>,
    },
    Compact(i64),
    Defragment,
    /// Disarms member 1's NOSPACE alarm.
    Disarm,
    /// Opens a watch, whose replies are shown under its name as they come.
    Watch {
        name: String,
        key: String,
        end: Option<String>,
        #[arg(key, optional)]
        rev: i64,
        #[arg(key)]
        at: Option<u64>,
    },
    /// Asks for a progress notice on a watch.
    Progress(String),
    Grant {
        lease: i64,
        ttl_secs: i64,
    },
    Revoke {
        lease: i64,
        #[arg(key)]
        at: Option<u64>,
    },
    Renew {
        lease: i64,
        #[arg(key)]
        at: Option<u64>,
    },
    Ttl {
        lease: i64,
        #[arg(key)]
        at: Option<u64>,
    },

    /// Lets this many seconds pass for every member that is not paused.
    Wait(f64),
    /// Drops every message to or from a member.
    Isolate(u64),
    /// Stops stepping one stage of a member: requests, raft, wal_writer, apply or backend.
    Stall(u64, String),
    /// Stops stepping a member at all. Its clock goes on.
    Pause(u64),
    /// Steps all stages of a member again.
    Resume(u64),
    /// Ends all isolations, stalls and pauses.
    Heal,
    /// Cuts a member's power. Its disk loses whatever was not synced.
    Crash(u64),
    Stop(u64),
    Restart(u64),
    /// Hands the lead from one member to another.
    MoveLeader(u64, u64),
    /// Changes one bit of this text in a member's db file, wherever the file has it.
    Rot(u64, String),
    /// Starts a member's healer, which in a server always runs. It ends when the member does.
    RunHealer(u64),

    /// Shows each member's role, term and indexes.
    Status,
    /// Shows the names of a member's files.
    Files(u64),
    /// Switches on or off the showing of messages and WAL syncs. Idle heartbeats are left out.
    Trace(bool),
}

#[derive(Default)]
pub struct ScriptRunner {
    cluster: Option<ScriptedCluster>,
}

impl goldenscript::Runner for ScriptRunner {
    type Command = ScriptCommand;

    fn run(&mut self, command: &ScriptCommand, _: &goldenscript::Context) -> Result<String, Box<dyn Error>> {
        if let ScriptCommand::Start {
            members,
            as_3_5,
            snapshot_entries,
            checkpoint_secs,
            quota_bytes,
            auto_defrag,
        } = *command
        {
            let defaults = StageSettings::default();
            let settings = StageSettings {
                snapshot_entries: snapshot_entries.unwrap_or(defaults.snapshot_entries),
                snapshot_gap: Duration::ZERO,
                catch_up_entries: 1,
                lease_checkpoint_interval: checkpoint_secs.map(Duration::from_secs),
                quota: Quota {
                    bytes: quota_bytes.unwrap_or(defaults.quota.bytes),
                    defragments_itself: auto_defrag,
                },
                ..defaults
            };
            let version = if as_3_5 { EtcdVersion::V3_5 } else { EtcdVersion::NEWEST };
            self.cluster = Some(ScriptedCluster::found(members, settings, version));
        }
        let cluster = self.cluster.as_mut().ok_or("a script begins with `start`")?;
        carry_out(command, cluster)?;
        Ok(cluster.run_and_report())
    }
}

fn carry_out(command: &ScriptCommand, cluster: &mut ScriptedCluster) -> Result<(), Box<dyn Error>> {
    let or_first = |at: &Option<u64>| at.unwrap_or(1);
    let bytes = |text: &Option<String>| text.clone().unwrap_or_default().into();
    match command {
        ScriptCommand::Start { .. } => {}
        ScriptCommand::Put { key, value, lease, repeat, at } => {
            let request = calls::put(key, &value.repeat(repeat.unwrap_or(1)), *lease);
            cluster.write(or_first(at), format!("put {key}"), request)
        }
        ScriptCommand::PutIf { key, mod_revision, value } => {
            let request =
                calls::put_if(key, CompareTarget::Mod, TargetUnion::ModRevision(*mod_revision), value);
            cluster.write(1, format!("put_if {key}"), request)
        }
        ScriptCommand::PutIfValue { key, expected, value } => {
            let request =
                calls::put_if(key, CompareTarget::Value, TargetUnion::Value(expected.clone().into()), value);
            cluster.write(1, format!("put_if_value {key}"), request)
        }
        ScriptCommand::Delete { key, end } => {
            cluster.write(1, format!("delete {key}"), calls::delete(key, bytes(end)))
        }
        ScriptCommand::Get { key, end, rev, limit, serializable, at } => {
            let request = RangeRequest {
                key: key.clone().into(),
                range_end: bytes(end),
                revision: *rev,
                limit: *limit,
                serializable: *serializable,
                ..Default::default()
            };
            cluster.read(or_first(at), format!("get {key}"), request)
        }
        ScriptCommand::Compact(revision) => {
            cluster.write(1, format!("compact {revision}"), calls::compact(*revision))
        }
        ScriptCommand::Defragment => cluster.defragment(1),
        ScriptCommand::Disarm => cluster.write(1, "disarm".into(), calls::disarm()),
        ScriptCommand::Watch { name, key, end, rev, at } => {
            let request = WatchCreateRequest {
                key: key.clone().into(),
                range_end: bytes(end),
                start_revision: *rev,
                ..Default::default()
            };
            cluster.watch(or_first(at), name, &request)
        }
        ScriptCommand::Progress(name) => {
            cluster.watches.get_mut(name).ok_or("no such watch")?.request_progress()
        }
        ScriptCommand::Grant { lease, ttl_secs } => {
            cluster.write(1, format!("grant {lease}"), calls::grant(*lease, *ttl_secs))
        }
        ScriptCommand::Revoke { lease, at } => {
            cluster.write(or_first(at), format!("revoke {lease}"), calls::revoke(*lease))
        }
        ScriptCommand::Renew { lease, at } => cluster.renew(or_first(at), *lease),
        ScriptCommand::Ttl { lease, at } => cluster.time_to_live(or_first(at), *lease),
        ScriptCommand::Wait(secs) => cluster.wait(Duration::from_secs_f64(*secs)),
        ScriptCommand::Isolate(id) => cluster.machine(*id).is_isolated = true,
        ScriptCommand::Stall(id, stage) => cluster.machine(*id).stalled.push(stage_named(stage)?),
        ScriptCommand::Pause(id) => cluster.machine(*id).stalled.extend(StageName::ALL),
        ScriptCommand::Resume(id) => cluster.machine(*id).stalled.clear(),
        ScriptCommand::Heal => cluster.heal(),
        ScriptCommand::Crash(id) => cluster.crash(*id),
        ScriptCommand::Stop(id) => cluster.stop(*id),
        ScriptCommand::Restart(id) => cluster.restart(*id),
        ScriptCommand::MoveLeader(from, to) => cluster.move_leader(*from, *to),
        ScriptCommand::Rot(id, text) => cluster.machine(*id).rot(text)?,
        ScriptCommand::RunHealer(id) => cluster.run_healer(*id),
        ScriptCommand::Status => cluster.show_status(),
        ScriptCommand::Files(id) => cluster.show_files(*id),
        ScriptCommand::Trace(is_on) => cluster.is_tracing = *is_on,
    }
    Ok(())
}

fn stage_named(name: &str) -> Result<StageName, String> {
    match name {
        "requests" => Ok(StageName::Requests),
        "raft" => Ok(StageName::Raft),
        "wal_writer" => Ok(StageName::WalWriter),
        "apply" => Ok(StageName::Apply),
        "backend" => Ok(StageName::Backend),
        _ => Err(format!("there is no stage called {name}")),
    }
}
