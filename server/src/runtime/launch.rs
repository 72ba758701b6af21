//! Starting the workers of a recovered member, and stopping them.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use retcd_config::MemberConfig;
use retcd_core::{RaftInput, Requester, Scheduler, StageName};
use retcd_formats::Member;
use retcd_net::ConnectionGate;
use retcd_peer::{LocalPeer, PeerTransport};
use retcd_snap::SnapDir;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::announcer::Announcer;
use super::driver::Driver;
use super::gate_control::GateControl;
use super::peer_host::PeerHost;
use super::step_metrics::StepMetrics;
use super::{ExitReason, HandleParts, MemberHandle};
use crate::bootstrap::Recovered;
use crate::limits::Budget;

/// The threads of a running member. Dropping it stops them as a crash would.
pub struct RunningStages {
    scheduler: Arc<Scheduler>,
    transport: Arc<PeerTransport>,
    exit_reasons: mpsc::UnboundedReceiver<ExitReason>,
    threads: Vec<JoinHandle<()>>,
    /// Raft and the peers have a thread to themselves, so that no client can delay a heartbeat.
    pub raft_runtime: Handle,
    raft_runtime_ends: CancellationToken,
}

/// The requests stage runs on the current runtime, among the clients' tasks. So a whole batch of calls or of
/// answers costs one wake-up across threads. `gate` is that of the client ports, which a fence closes.
pub fn launch(
    recovered: Recovered,
    config: &MemberConfig,
    client: retcd_net::HttpClient,
    gate: ConnectionGate,
) -> io::Result<(MemberHandle, RunningStages)> {
    let Recovered { stages, settings, snaps, expected_members } = recovered;
    let scheduler = Scheduler::new(stages);
    let shared = Arc::clone(scheduler.shared());
    let raft_runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (exit_sender, exit_receiver) = mpsc::unbounded_channel();

    let host = PeerHost {
        scheduler: Arc::clone(&scheduler),
        pinned_version: config.etcd_version,
        exit_reasons: exit_sender.clone(),
    };
    let local = describe(host, config, client, snaps, &expected_members);
    let transport = Arc::new(PeerTransport::new(local, raft_runtime.handle().clone()));
    let gate_control = Arc::new(GateControl::new(&gate, &shared));
    let announcer = Arc::new(Announcer::new(&shared, &transport, &gate_control, expected_members));
    announcer.announce_state();
    announcer.announce_fence();

    let epoch = Instant::now();
    let handle = MemberHandle(Arc::new(HandleParts {
        shared,
        transport: Arc::clone(&transport),
        gate,
        gate_control,
        requester: Requester::new(&scheduler, &settings),
        budget: Budget::new(config),
        quota: settings.quota,
        election_timeout: settings.election_timeout(),
        request_timeout: settings.request_timeout(),
        scheduler: Arc::clone(&scheduler),
        epoch,
        published: announcer.published.subscribe(),
        contested: announcer.contested.subscribe(),
        leader: announcer.leader.subscribe(),
        fence_changed: announcer.fence_changed.subscribe(),
        request_bytes_max: config.max_request_bytes as usize,
        pinned_version: config.etcd_version,
    }));
    let mut running = RunningStages {
        scheduler: Arc::clone(&scheduler),
        transport: Arc::clone(&transport),
        exit_reasons: exit_receiver,
        threads: Vec::new(),
        raft_runtime: raft_runtime.handle().clone(),
        raft_runtime_ends: CancellationToken::new(),
    };

    let metrics =
        StepMetrics { expected_apply_time: config.warning_apply_duration, heartbeat_interval: settings.tick };
    let driver = Driver { scheduler, transport, announcer, metrics, exit_reasons: exit_sender, epoch };
    running.threads.push(driver.spawn_thread("wal-writer", StageName::WalWriter)?);
    running.threads.push(driver.spawn_thread("backend", StageName::Backend)?);
    running.threads.push(driver.spawn_thread("apply", StageName::Apply)?);
    raft_runtime.spawn(driver.task(StageName::Raft));
    let ends = running.raft_runtime_ends.clone().cancelled_owned();
    running
        .threads
        .push(thread::Builder::new().name("raft".into()).spawn(move || raft_runtime.block_on(ends))?);
    tokio::spawn(driver.task(StageName::Requests));
    Ok((handle, running))
}

impl RunningStages {
    /// Waits for the member to end by itself.
    pub async fn exit_reason(&mut self) -> ExitReason {
        self.exit_reasons.recv().await.unwrap_or(ExitReason::Stopped)
    }

    /// Finishes what is on its way to disk, and takes a snapshot.
    pub async fn stop_cleanly(&mut self) -> Result<(), retcd_core::FatalError> {
        self.scheduler.post_to_raft(RaftInput::Stop);
        loop {
            match self.exit_reason().await {
                ExitReason::Stopped => return Ok(()),
                ExitReason::Fatal(fatal) => return Err(fatal),
                ExitReason::Removed => {}
            }
        }
    }

    /// Returns once the threads have let go of the data dir.
    pub async fn join(mut self) {
        let threads = std::mem::take(&mut self.threads);
        drop(self);
        let join_all = || {
            for thread in threads {
                _ = thread.join();
            }
        };
        _ = tokio::task::spawn_blocking(join_all).await;
    }
}

impl Drop for RunningStages {
    fn drop(&mut self) {
        self.scheduler.close();
        self.transport.close();
        self.raft_runtime_ends.cancel();
    }
}

/// What the transport tells the peers about this member.
fn describe(
    host: PeerHost,
    config: &MemberConfig,
    client: retcd_net::HttpClient,
    snaps: SnapDir,
    expected_members: &[Member],
) -> LocalPeer {
    let identity = host.scheduler.shared().identity;
    let state = host.scheduler.shared().state();
    let own = expected_members
        .iter()
        .chain(state.cluster.member(identity.member))
        .find(|m| m.id == identity.member);
    let configured = || config.initial_advertise_peer_urls.iter().map(ToString::to_string).collect();
    LocalPeer {
        cluster: identity.cluster,
        member: identity.member,
        peer_urls: own.map_or_else(configured, |own| own.peer_urls.clone()),
        host: Box::new(host),
        client,
        snaps,
        read_timeout: config.raft_read_timeout,
    }
}
