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
use super::drive::{Loans, Wiring};
use super::mailbox::Mail;
use super::peer_host::PeerHost;
use super::{Ending, Node, Shared};
use crate::bootstrap::Recovered;
use crate::limits::Budget;

/// The threads of a running member. Dropping it stops them as a crash would.
pub struct Running {
    mail: Arc<Mail>,
    transport: Arc<Transport>,
    endings: mpsc::UnboundedReceiver<Ending>,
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
    let Stages { board, raft, journal, apply, storage } = stages;
    let raft_runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mail, (endings, ended)) = (Arc::new(Mail::default()), mpsc::unbounded_channel());
    let host = PeerHost {
        board: Arc::clone(&board),
        mail: Arc::clone(&mail),
        pinned_version: config.etcd_version,
        endings: endings.clone(),
    };
    let local = describe(host, config, client, snaps, &expected_members);
    let transport = Arc::new(Transport::new(local, raft_runtime.handle().clone()));
    let (raft, apply) = (Arc::new(Mutex::new(raft)), Arc::new(Mutex::new(apply)));
    let loans = Loans { raft: Arc::downgrade(&raft), apply: Arc::downgrade(&apply), are_open: false.into() };
    let wiring = Wiring {
        mail,
        board,
        transport,
        endings,
        epoch: Instant::now(),
        expected_apply_time: config.warning_apply_duration,
        loans: Arc::new(loans),
    };
    let mut running = Running {
        mail: Arc::clone(&wiring.mail),
        transport: Arc::clone(&wiring.transport),
        endings: ended,
        threads: Vec::new(),
        raft_runtime: raft_runtime.handle().clone(),
        raft_runtime_ends: CancellationToken::new(),
    };

    running.threads.push(wiring.spawn_thread("journal", Arc::new(Mutex::new(journal)))?);
    running.threads.push(wiring.spawn_thread("storage", Arc::new(Mutex::new(storage)))?);
    running.threads.push(wiring.spawn_thread("apply", apply)?);
    raft_runtime.spawn(wiring.clone().run_raft(raft, settings.tick));
    let ends = running.raft_runtime_ends.clone().cancelled_owned();
    running
        .threads
        .push(std::thread::Builder::new().name("raft".into()).spawn(move || raft_runtime.block_on(ends))?);

    let (published, leader) = (watch::Sender::new(()), watch::Sender::new(None));
    let unix_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let Wiring { mail, board, transport, epoch, .. } = wiring.clone();
    let node = Node(Arc::new(Shared {
        ids: RequestIds::new(board.identity.member, unix_millis),
        budget: Budget::new(config),
        cannot_defragment: watch::Sender::new(false),
        board,
        transport,
        mail,
        epoch,
        published: published.subscribe(),
        leader: leader.subscribe(),
        election_timeout: settings.election_timeout(),
        request_bytes_max: config.max_request_bytes as usize,
        pinned_version: config.etcd_version,
    }));
    let (proposals, reads, cluster, alarms) = Default::default();
    let (shared, expected) = (node.clone(), expected_members);
    tokio::spawn(
        Dispatcher { node: shared, proposals, reads, published, leader, wiring, cluster, alarms, expected }
            .run(),
    );
    Ok((node, running))
}

impl Running {
    /// Waits for the member to end by itself.
    pub async fn ending(&mut self) -> Ending {
        self.endings.recv().await.unwrap_or(Ending::Stopped)
    }

    /// Finishes what is on its way to disk, and takes a snapshot.
    pub async fn stop_cleanly(&mut self) -> Result<(), retcd_core::Halt> {
        self.mail.raft.post([RaftInput::Stop]);
        loop {
            match self.ending().await {
                Ending::Stopped => return Ok(()),
                Ending::Halted(halt) => return Err(halt),
                Ending::Removed => {}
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
        self.mail.close();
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
    let (identity, state) = (host.board.identity, host.board.state());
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
