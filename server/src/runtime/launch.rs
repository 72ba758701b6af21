//! Starting the stages of a recovered member, and stopping them.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use retcd_core::{RaftInput, Stages};
use retcd_formats::{Member, RequestIds};
use retcd_peer::{Local, Transport};
use retcd_snap::SnapDir;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::dispatch::Dispatcher;
use super::drive::{BorrowableStages, StageDriver};
use super::mailbox::Mailboxes;
use super::peer_host::PeerHost;
use super::{ExitReason, Node, Shared};
use crate::bootstrap::Recovered;
use crate::limits::Budget;

/// The threads of a running member. Dropping it stops them as a crash would.
pub struct Running {
    mailboxes: Arc<Mailboxes>,
    transport: Arc<Transport>,
    exit_reasons: mpsc::UnboundedReceiver<ExitReason>,
    threads: Vec<JoinHandle<()>>,
    /// Raft and the peers have a thread to themselves, so that no client can delay a heartbeat.
    pub raft_runtime: Handle,
    raft_runtime_ends: CancellationToken,
}

/// The dispatcher runs on the current runtime.
pub fn launch(
    recovered: Recovered,
    config: &retcd_config::Config,
    client: retcd_net::Client,
) -> io::Result<(Node, Running)> {
    let Recovered { stages, settings, snaps, expected_members } = recovered;
    let Stages { shared, raft, wal_writer, apply, backend } = stages;
    let raft_runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mailboxes, (exit_reasons, ended)) = (Arc::new(Mailboxes::default()), mpsc::unbounded_channel());
    let host = PeerHost {
        shared: Arc::clone(&shared),
        mailboxes: Arc::clone(&mailboxes),
        pinned_version: config.etcd_version,
        exit_reasons: exit_reasons.clone(),
    };
    let local = describe(host, config, client, snaps, &expected_members);
    let transport = Arc::new(Transport::new(local, raft_runtime.handle().clone()));
    let (raft, apply) = (Arc::new(Mutex::new(raft)), Arc::new(Mutex::new(apply)));
    let borrowable = BorrowableStages {
        raft: Arc::downgrade(&raft),
        apply: Arc::downgrade(&apply),
        are_open: false.into(),
    };
    let driver = StageDriver {
        mailboxes,
        shared,
        transport,
        exit_reasons,
        epoch: Instant::now(),
        expected_apply_time: config.warning_apply_duration,
        borrowable: Arc::new(borrowable),
    };
    let mut running = Running {
        mailboxes: Arc::clone(&driver.mailboxes),
        transport: Arc::clone(&driver.transport),
        exit_reasons: ended,
        threads: Vec::new(),
        raft_runtime: raft_runtime.handle().clone(),
        raft_runtime_ends: CancellationToken::new(),
    };

    running.threads.push(driver.spawn_thread("wal-writer", Arc::new(Mutex::new(wal_writer)))?);
    running.threads.push(driver.spawn_thread("backend", Arc::new(Mutex::new(backend)))?);
    running.threads.push(driver.spawn_thread("apply", apply)?);
    raft_runtime.spawn(driver.clone().run_raft(raft, settings.tick));
    let ends = running.raft_runtime_ends.clone().cancelled_owned();
    running
        .threads
        .push(std::thread::Builder::new().name("raft".into()).spawn(move || raft_runtime.block_on(ends))?);

    let (published, leader) = (watch::Sender::new(()), watch::Sender::new(None));
    let unix_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let StageDriver { mailboxes, shared, transport, epoch, .. } = driver.clone();
    let node = Node(Arc::new(Shared {
        ids: RequestIds::new(shared.identity.member, unix_millis),
        budget: Budget::new(config),
        cannot_defragment: watch::Sender::new(false),
        shared,
        transport,
        mailboxes,
        epoch,
        published: published.subscribe(),
        leader: leader.subscribe(),
        election_timeout: settings.election_timeout(),
        request_bytes_max: config.max_request_bytes as usize,
        pinned_version: config.etcd_version,
    }));
    let (proposals, reads, cluster, alarms) = Default::default();
    tokio::spawn(
        Dispatcher {
            node: node.clone(),
            proposals,
            reads,
            published,
            leader,
            driver,
            cluster,
            alarms,
            expected: expected_members,
        }
        .run(),
    );
    Ok((node, running))
}

impl Running {
    /// Waits for the member to end by itself.
    pub async fn exit_reason(&mut self) -> ExitReason {
        self.exit_reasons.recv().await.unwrap_or(ExitReason::Stopped)
    }

    /// Finishes what is on its way to disk, and takes a snapshot.
    pub async fn stop_cleanly(&mut self) -> Result<(), retcd_core::FatalError> {
        self.mailboxes.raft.post([RaftInput::Stop]);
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
        _ = tokio::task::spawn_blocking(|| threads.into_iter().for_each(|thread| _ = thread.join())).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.mailboxes.close();
        self.transport.close();
        self.raft_runtime_ends.cancel();
    }
}

fn describe(
    host: PeerHost,
    config: &retcd_config::Config,
    client: retcd_net::Client,
    snaps: SnapDir,
    expected_members: &[Member],
) -> Local {
    let (identity, state) = (host.shared.identity, host.shared.state());
    let own = expected_members
        .iter()
        .chain(state.cluster.member(identity.member))
        .find(|m| m.id == identity.member);
    let configured = || config.initial_advertise_peer_urls.iter().map(ToString::to_string).collect();
    Local {
        cluster: identity.cluster,
        member: identity.member,
        peer_urls: own.map_or_else(configured, |own| own.peer_urls.clone()),
        host: Box::new(host),
        client,
        snaps,
        read_timeout: config.raft_read_timeout,
    }
}
