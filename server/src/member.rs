//! Starts and stops a member, and fixes the order of the steps.
//!
//! [`LocalMember::start`] recovers the data dir and serves peers and metrics. [`LocalMember::ready`] waits
//! until the member has caught up, and only then serves clients. [`LocalMember::stop`] shuts down cleanly.
//!
//! A member that is fenced before it is ready serves its client ports at once, so that it can say why. Their
//! gate stays closed until it has been healed and has caught up.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use retcd_config::{Gate, MemberConfig, Url};
use retcd_core::FatalError;
use retcd_formats::Revision;
use retcd_net::Shutdown;
use retcd_peer::PeerClient;
use retcd_telemetry::traces::Tracer;
use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::api::{self, Api};
use crate::auth::TokenProvider;
use crate::background::corruption::CorruptionChecker;
use crate::bootstrap;
use crate::cluster_client::ClusterClient;
use crate::grpc::MeterOptions;
use crate::healing::{DbRequestTokens, HealingSource, ServerHealingHost};
use crate::http::{ClientRoutes, Grpc, MonitoringRoutes, PeerRoutes, WebRoutes};
use crate::listeners::{self, ListenerGroup, Listeners, MemberTls};
use crate::rejoin::{DataDirState, Rejoiner};
use crate::runtime::{self, ExitReason, MemberHandle, RunningStages};
use crate::{Error, background};

/// How long calls under way may take to finish at a stop. A client whose call is cut off asks another member.
const CALL_GRACE: Duration = Duration::from_secs(2);
/// How long the last messages to the peers may take at a stop.
const PEER_GRACE: Duration = Duration::from_millis(200);
const QUERY_TIMEOUT: Duration = Duration::from_secs(7);

/// A running member. Dropping it without [`LocalMember::stop`] is as safe as a crash.
pub struct LocalMember {
    handle: MemberHandle,
    running: RunningStages,
    background_tasks: JoinSet<()>,
    rejoiner: Rejoiner,
    /// What is needed to begin serving clients. It is `None` once the client ports are served.
    pending_clients: Option<PendingClients>,
    grpc: Arc<Grpc>,
    stopping: CancellationToken,
    clients: Shutdown,
    peers: Shutdown,
    tracer: Option<Tracer>,
    /// Whether the stages have already stopped by themselves, so that there is nothing to stop cleanly.
    has_ended: bool,
    /// Closes the listeners and their connections if the member is dropped.
    _closes_ports: [[DropGuard; 2]; 2],
}

struct PendingClients {
    config: MemberConfig,
    queries: PeerClient,
    ports: ListenerGroup,
    http_ports: ListenerGroup,
    web: Arc<WebRoutes>,
}

impl LocalMember {
    /// Recovers the data dir, and begins to answer peers and monitoring. Under `--rejoin`, a member whose
    /// data is lost first waits, for however long, until its cluster lets it replace itself.
    pub async fn start(mut config: MemberConfig) -> Result<LocalMember, Error> {
        bootstrap::log_settings(&config);
        let mut tls = MemberTls::load(&config)?;
        let tokens = TokenProvider::load(&config)?;
        let cluster_client = ClusterClient::new(&config)?;
        let rejoiner = Rejoiner::new(&config, &cluster_client);
        let tracer = if config.enable_distributed_tracing {
            Some(Tracer::new(&config).map_err(Error::refused)?)
        } else {
            None
        };
        // The data dir is locked before the ports are bound, so that a second server on a live dir is told
        // who holds the dir, and not that a port is taken.
        let dir_state = rejoiner.open_data_dir().await?;
        let is_first_start = matches!(&dir_state, DataDirState::Usable(opened) if opened.is_empty());
        let listeners = Listeners::bind(&config)?;
        // Discovery and a rejoin come after the steps above, which can fail, since neither a registration nor
        // a removal can be withdrawn.
        if is_first_start && config.needs_discovery() {
            bootstrap::discover(&mut config).await?;
            tls = MemberTls::load(&config)?;
        }
        let first_queries = PeerClient::new(listeners::peer_client(&config, &tls), QUERY_TIMEOUT);
        let recovered = rejoiner.recover(dir_state, &config, &first_queries).await?;
        let is_restart = !is_first_start && recovered.expected_members.is_empty();
        bootstrap::log_recovered(&recovered, &config, is_restart);
        let tls = tls.complete(&config)?;
        let listeners = listeners.secured(&tls);
        let peer_client = listeners::peer_client(&config, &tls);
        let queries = PeerClient::new(peer_client.clone(), QUERY_TIMEOUT);
        let clients = Shutdown::default();
        let (handle, running) = runtime::launch(recovered, &config, peer_client, clients.new_gate())?;
        log_acting_version(&handle);

        let stopping = CancellationToken::new();
        let peers = Shutdown::default();
        let closes_ports = [&clients, &peers].map(Shutdown::when_dropped);
        let api = Api::new(&handle, &queries, &config, tokens, stopping.clone());
        let db_request_tokens = DbRequestTokens::default();
        let peer_routes = PeerRoutes {
            handle: handle.clone(),
            leases: api.leases.clone(),
            members: Arc::clone(&api.members),
            healing_source: Arc::new(HealingSource::new(&handle, &queries)),
            db_request_tokens: db_request_tokens.clone(),
            query_runtime: Handle::current(),
        };
        {
            // Peer connections are served on Raft's thread.
            let _on_raft_runtime = running.raft_runtime.enter();
            listeners.peers.serve(Arc::new(peer_routes), &peers)?;
        }
        let monitoring = Arc::new(MonitoringRoutes::new(&handle, &config, listeners.connection_limits, tls));
        listeners.metrics.serve(Arc::clone(&monitoring), &clients)?;
        tracing::info!("local-member-id" = %handle.id(), "now serving peer/client/metrics");
        let healing_host = ServerHealingHost {
            handle: handle.clone(),
            queries: queries.clone(),
            cluster_client,
            tokens: db_request_tokens,
        };
        let background_tasks = background::start(&handle, &queries, healing_host, &config);

        let meter = MeterOptions {
            times_handling: config.metrics == "extensive",
            slow_call: config.warning_unary_request_duration,
            slow_read: config.warning_apply_duration,
        };
        let grpc = Arc::new(Grpc {
            api,
            message_bytes_max: api::message_bytes_max(&config),
            meter,
            tracer: tracer.clone(),
        });
        let web = Arc::new(WebRoutes::new(&monitoring, &grpc, &config));
        let pending_clients = Some(PendingClients {
            config,
            queries,
            ports: listeners.clients.behind(&handle.gate),
            http_ports: listeners.client_http.behind(&handle.gate),
            web,
        });
        Ok(LocalMember {
            handle,
            running,
            background_tasks,
            rejoiner,
            pending_clients,
            grpc,
            stopping,
            clients,
            peers,
            tracer,
            has_ended: false,
            _closes_ports: closes_ports,
        })
    }

    /// Returns the URLs that clients will be served on. If port 0 is advertised, these URLs are advertised
    /// instead. It must be called before [`LocalMember::ready`].
    pub fn settle_client_urls(&mut self) -> Vec<Url> {
        let Some(PendingClients { config, ports, .. }) = &mut self.pending_clients else { return Vec::new() };
        if config.advertise_client_urls.iter().any(|url| !url.is_unix() && url.port() == 0) {
            config.advertise_client_urls = ports.urls();
        }
        ports.urls()
    }

    /// Returns a function that connects to the gRPC service within this process. It holds only a weak
    /// reference, so it does not keep the member's files open.
    pub fn in_memory_dialer(&self) -> impl Fn() -> Option<DuplexStream> + Clone + Send + Sync + use<> {
        let grpc = Arc::downgrade(&self.grpc);
        let clients = self.clients.clone();
        let gate = self.handle.gate.clone();
        let runtime = Handle::current();
        move || {
            let _on_client_runtime = runtime.enter();
            Some(clients.connect_in_memory(&grpc.upgrade()?, &gate))
        }
    }

    /// Waits, for however long, until the member has caught up with its cluster and is not fenced; then
    /// serves clients.
    pub async fn ready(&mut self) -> Result<(), Error> {
        let Some(PendingClients { config, queries, .. }) = &self.pending_clients else { return Ok(()) };
        let handle = self.handle.clone();
        let config = config.clone();
        let queries = queries.clone();
        let mut catch_up = pin!(async {
            // A fenced member's data is about to be replaced by a db that the healer has checked.
            let has_data = !handle.shared.is_fenced() && handle.state().view.revision() > Revision::FIRST;
            if config.gate(Gate::InitialCorruptCheck) && has_data {
                CorruptionChecker { handle: handle.clone(), queries }
                    .check_at_start()
                    .await
                    .map_err(Error::refused)?;
            }
            if runtime::publish(&handle, &config).await.is_err() {
                // The member is stopping, and another branch of the `select!` will return the reason.
                std::future::pending::<()>().await;
            }
            Ok::<_, Error>(())
        });
        loop {
            let has_pending_ports = self.pending_clients.is_some();
            tokio::select! {
                caught_up = &mut catch_up => break caught_up?,
                Ok(()) = handle.wait_until_gate_is_closed(), if has_pending_ports => self.serve_client_ports()?,
                error = self.failure() => return Err(error),
            }
        }
        self.handle.finish_start();
        self.serve_client_ports()?;
        tracing::info!("ready to serve client requests");
        self.background_tasks.spawn(self.rejoiner.clone().finish(self.handle.clone()));
        Ok(())
    }

    /// Does nothing if they are served already.
    fn serve_client_ports(&mut self) -> Result<(), Error> {
        if let Some(PendingClients { ports, http_ports, web, .. }) = self.pending_clients.take() {
            // The gRPC ports also serve HTTP, unless `--listen-client-http-urls` gives that its own ports.
            let shared_web = http_ports.urls().is_empty().then(|| Arc::clone(&web));
            ports.serve(
                Arc::new(ClientRoutes { grpc: Some(Arc::clone(&self.grpc)), web: shared_web }),
                &self.clients,
            )?;
            http_ports.serve(Arc::new(ClientRoutes { grpc: None, web: Some(web) }), &self.clients)?;
        }
        Ok(())
    }

    /// Waits until the member cannot go on.
    pub async fn failure(&mut self) -> Error {
        let exit_reason = self.running.exit_reason().await;
        self.has_ended = !matches!(exit_reason, ExitReason::Removed);
        match exit_reason {
            ExitReason::Fatal(fatal) => self.rejoiner.note_failure(&self.handle, fatal),
            ExitReason::Stopped | ExitReason::Removed => {
                tracing::warn!(
                    error = "the member has been permanently removed from the cluster",
                    "server error"
                );
                tracing::warn!("data-dir used by this member must be removed");
                FatalError::Removed.into()
            }
        }
    }

    /// Transfers the leadership, lets calls finish, and leaves the data dir so that a compatible etcd can
    /// open it.
    pub async fn stop(mut self) -> Result<(), Error> {
        tracing::info!("local-member-id" = %self.handle.id(), "closing etcd server");
        self.background_tasks.shutdown().await;
        self.handle.requester.stop_expiring_leases();
        if !self.has_ended {
            hand_over(&self.handle).await;
        }
        self.stopping.cancel();
        self.clients.run(CALL_GRACE).await;
        let stopped = if self.has_ended { Ok(()) } else { self.running.stop_cleanly().await };
        self.handle.transport.close();
        tracing::info!("stopping serving peer traffic");
        self.peers.run(PEER_GRACE).await;
        tracing::info!("stopped serving peer traffic");
        self.running.join().await;
        if let Some(tracer) = self.tracer {
            tracer.stop().await;
        }
        Ok(stopped?)
    }
}

fn log_acting_version(handle: &MemberHandle) {
    let state = handle.state();
    let identity = handle.shared.identity;
    let acting = handle.announced_version();
    let readable_by = state.cluster.effective_version();
    let rollback = if acting == readable_by {
        format!("etcd {acting} can take this data dir back")
    } else {
        format!("etcd {readable_by} can take this data dir back until every member has moved on")
    };
    tracing::info!(
        "local-member-id" = %identity.member,
        "cluster-id" = %identity.cluster,
        revision = state.view.revision().0,
        "applied-index" = state.applied.0,
        "acting as etcd {acting}; {rollback}"
    );
}

/// Transfers the leadership before a stop, which spares the others an election timeout. It picks the
/// connected voter that has most of the log, since that one can take over soonest.
async fn hand_over(handle: &MemberHandle) {
    _ = tokio::time::timeout(handle.election_timeout, handle.requester.checkpoint_before_handing_over())
        .await;
    let Ok(progress) = handle.progress().await else {
        let leader = handle.shared.leader().unwrap_or_default();
        tracing::info!("current-leader-member-id" = %leader, "skipped leadership transfer; local server is not leader");
        return;
    };
    let voters = handle.state().cluster.membership.voters.clone();
    if voters.len() <= 1 {
        tracing::info!("skipped leadership transfer for single voting member cluster");
        return;
    }
    let candidates = handle
        .peers()
        .into_iter()
        .filter(|peer| voters.contains(&peer.id) && handle.transport.active_since(peer.id).is_some());
    let Some(transferee) = candidates.max_by_key(|peer| progress.get(&peer.id).copied()) else {
        tracing::warn!(error = "no other voter is connected", "leadership transfer failed");
        return;
    };
    let transferred =
        tokio::time::timeout(2 * handle.election_timeout, handle.transfer_leadership(transferee.id)).await;
    if !matches!(transferred, Ok(Ok(()))) {
        let error = "it did not take over in time; the others will hold an election";
        tracing::warn!("transferee-member-id" = %transferee.id, error, "leadership transfer failed");
    }
}
