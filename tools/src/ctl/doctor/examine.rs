//! Gathers what `doctor` needs to know of each member: its status, metrics, hash, certificates, and whether
//! it can read through a quorum. The other modules draw the findings from that.

use std::time::Duration;

use futures_util::future::join_all;
use retcd_client::pb::{AlarmMember, AlarmType};
use retcd_client::{Client, Get, Refusal};
use retcd_config::Url;
use retcd_net::SocketOptions;
use retcd_tls::{Connector, DialOptions};
use tokio::time::{Instant, sleep, timeout};

use super::condition::ReportedCondition;
use crate::Result;
use crate::ctl::Context;
use crate::ctl::forecast::{self, Forecast, WARNING_PERCENT, gets_below, percent};
use crate::ctl::member_status::{self, ListedMember, MemberStatus};
use crate::ctl::metrics::{self, Metrics, quota_bytes};

/// The timeout of calls that a running member answers at once, unless `--command-timeout` is given.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout of calls that read a whole db, unless `--command-timeout` is given.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);
/// A link to a member that has just started shows as up only with its first heartbeat, for which etcd waits 1.7 s.
const LINK_UP_TIME: Duration = Duration::from_millis(2400);
/// A link to a machine that has vanished shows as up until its 5 s of silence are over.
const LINK_DOWN_TIME: Duration = Duration::from_secs(6);
/// The pause between two readings of the metrics, while the links may still be settling.
const LINK_PAUSE: Duration = Duration::from_millis(300);

/// Everything that was gathered about the cluster.
pub(super) struct ExaminedCluster {
    pub members: Vec<ExaminedMember>,
    /// The raised alarms. This is `None` without a quorum, since they are not asked for then.
    pub alarms: Option<Result<Vec<AlarmMember>, String>>,
    /// The revision at which the members were asked for their hashes.
    pub hashed_revision: i64,
    /// The size of a db without history. It is measured only if space is short.
    pub live_bytes: Option<u64>,
}

/// Everything that was gathered about one member.
pub(super) struct ExaminedMember {
    pub listed: ListedMember,
    /// A read through the quorum. It is tried only on a voter that answers, and only if it might succeed.
    pub read: Option<Result<(), String>>,
    pub metrics: Option<Result<Metrics, String>>,
    /// The metrics of a member that gave no status, if it serves them all the same. A fenced one does.
    metrics_without_status: Option<Metrics>,
    pub hash: Option<HashAnswer>,
    /// The member's auth revision. It is set only if no member's changed while they were being asked.
    pub steady_auth_revision: Option<u64>,
    /// Each of the member's TLS URLs that can be reached from here, and the days until its certificate
    /// expires.
    pub certificates: Vec<(String, i32)>,
}

/// How a member answered the HashKV call.
pub(super) enum HashAnswer {
    Given {
        compacted: i64,
        hash: u32,
    },
    /// The member has applied the whole log, and still lacks a revision that another member has.
    LacksRevision,
    Denied(String),
    Failed(String),
}

pub(super) async fn examine(context: &Context, metrics_endpoints: &[String]) -> Result<ExaminedCluster> {
    let began = Instant::now();
    let listed_members = member_status::ask_all(context, probe_timeout(context)).await?;
    let read_timeout = read_timeout(context, &listed_members);
    let members = join_all(
        listed_members
            .into_iter()
            .map(|listed| examine_one(context, listed, read_timeout, metrics_endpoints)),
    )
    .await;
    let mut cluster = ExaminedCluster { members, alarms: None, hashed_revision: 0, live_bytes: None };
    cluster.fetch_metrics(context, metrics_endpoints).await;
    let first_look = Instant::now();
    while cluster.has_broken_link() && first_look.elapsed() < LINK_UP_TIME
        || cluster.has_link_to_silent_member() && began.elapsed() < LINK_DOWN_TIME
    {
        sleep(LINK_PAUSE).await;
        cluster.fetch_metrics(context, metrics_endpoints).await;
    }
    cluster.ask_hashes(context).await;
    let Some(informed) = cluster.members.iter().find(|member| member.reaches_quorum()) else {
        return Ok(cluster);
    };
    let client = informed.client(context)?;
    let alarms = client.alarm_list().await;
    cluster.alarms = Some(alarms.map(|listed| listed.alarms).map_err(|error| error.to_string()));
    cluster.ask_auth_revisions(context).await;
    if cluster.members.iter().any(is_crowded) {
        let revision = cluster.hashed_revision;
        let measured = timeout(scan_timeout(context), forecast::measure(&client, revision, revision)).await;
        cluster.live_bytes = measured.ok().and_then(Result::ok).flatten();
    }
    Ok(cluster)
}

pub(super) fn probe_timeout(context: &Context) -> Duration {
    context.connector.command_timeout.unwrap_or(PROBE_TIMEOUT)
}

fn scan_timeout(context: &Context) -> Duration {
    context.connector.command_timeout.unwrap_or(SCAN_TIMEOUT)
}

/// How long a read through the quorum is worth waiting for. `None` if it cannot succeed.
fn read_timeout(context: &Context, listed_members: &[ListedMember]) -> Option<Duration> {
    let voters = Vec::from_iter(listed_members.iter().filter(|listed| !listed.member.is_learner));
    let answers = Vec::from_iter(voters.iter().flat_map(|listed| &listed.answer));
    if answers.len() > voters.len() / 2 {
        // A majority answers, so allow the full timeout: an election may be under way.
        return Some(context.connector.timeout());
    }
    // The silent voters may only be out of this machine's reach, so try briefly if anyone knows a leader.
    answers.iter().any(|answer| answer.status.leader != 0).then(|| probe_timeout(context))
}

async fn examine_one(
    context: &Context,
    listed: ListedMember,
    read_timeout: Option<Duration>,
    metrics_endpoints: &[String],
) -> ExaminedMember {
    let urls = listed.member.client_ur_ls.iter().chain(&listed.member.peer_ur_ls);
    let days = urls.map(async |url| Some((url.clone(), days_left(context, url).await?)));
    let read = async {
        let answer = listed.answer.as_ref().ok().filter(|_| !listed.member.is_learner)?;
        if ReportedCondition::of(Some(&answer.status), None).fence.is_some() {
            return None;
        }
        Some(read_through_quorum(context, answer, read_timeout?).await)
    };
    let (days, read, metrics_without_status) =
        tokio::join!(join_all(days), read, metrics_if_silent(context, &listed, metrics_endpoints));
    let certificates = days.into_iter().flatten().collect();
    ExaminedMember {
        listed,
        read,
        metrics: None,
        metrics_without_status,
        hash: None,
        steady_auth_revision: None,
        certificates,
    }
}

/// Looks for the metrics of a member that gave no status, wherever they may be served.
async fn metrics_if_silent(
    context: &Context,
    listed: &ListedMember,
    metrics_endpoints: &[String],
) -> Option<Metrics> {
    if listed.answer.is_ok() {
        return None;
    }
    let endpoints =
        listed.member.client_ur_ls.iter().chain(&context.connector.endpoints).chain(metrics_endpoints);
    let found = join_all(endpoints.map(|endpoint| probe_metrics(context, endpoint))).await;
    found.into_iter().flatten().find(|metrics| metrics.member_id() == Some(listed.member.id))
}

/// The metrics at an endpoint, if it gives them at once.
pub(super) async fn probe_metrics(context: &Context, endpoint: &str) -> Option<Metrics> {
    timeout(probe_timeout(context), metrics::fetch(context, endpoint)).await.ok()?.ok()
}

async fn read_through_quorum(
    context: &Context,
    member: &MemberStatus,
    time_limit: Duration,
) -> Result<(), String> {
    let client = context.connector.client_at(&member.endpoint).map_err(|failure| failure.message)?;
    match client.with_timeout(time_limit).send(Get::new("health").count_only()).await {
        // A denied read counts as success, since only a member that has reached its quorum denies one.
        Err(error) if !is_denial(&error) => Err(error.to_string()),
        _ => Ok(()),
    }
}

/// Whether the member refused the call for lack of a login or a permission.
pub(super) fn is_denial(error: &retcd_client::Error) -> bool {
    match error {
        // In the maintenance calls, older releases of etcd return their auth store's errors untranslated.
        retcd_client::Error::Rpc(status) => status.message().starts_with("auth: "),
        _ => matches!(error.refusal(), Some(Refusal::PermissionDenied | Refusal::UserEmpty)),
    }
}

/// The days until the certificate at a TLS URL expires. The certificate is not verified, so that an expired
/// one can be reported. No request is sent.
pub(super) async fn days_left(context: &Context, url: &str) -> Option<i32> {
    let url = url.parse::<Url>().ok().filter(Url::is_tls)?;
    let dialing = DialOptions { skips_verification: true, ..context.connector.access.dialing() };
    let look = async {
        let socket = SocketOptions::default().connect(&url).await.ok()?;
        let connector = Connector::for_http1(&dialing).ok()?;
        let stream = connector.connect(socket, url.host()).await.ok()?;
        retcd_tls::days_left(&stream).ok()
    };
    timeout(probe_timeout(context), look).await.ok()?
}

async fn ask_hash(context: &Context, member: &ExaminedMember, revision: i64) -> HashAnswer {
    let client = match member.client(context) {
        Ok(client) => client.with_timeout(scan_timeout(context)),
        Err(failure) => return HashAnswer::Failed(failure.message),
    };
    let hashed = match client.hash_kv(revision).await {
        // No member hashes at the very revision of its compaction, unless asked for its newest.
        Err(error) if error.refusal() == Some(Refusal::Compacted) => {
            let newest = client.hash_kv(0).await.ok();
            newest.filter(|newest| newest.header.unwrap_or_default().revision == revision).ok_or(error)
        }
        hashed => hashed,
    };
    match hashed {
        Ok(hashed) => HashAnswer::Given { compacted: hashed.compact_revision, hash: hashed.hash },
        Err(error) if error.refusal() == Some(Refusal::FutureRevision) => HashAnswer::LacksRevision,
        Err(error) if is_denial(&error) => HashAnswer::Denied(error.to_string()),
        Err(error) => HashAnswer::Failed(error.to_string()),
    }
}

impl ExaminedCluster {
    pub fn voters(&self) -> impl Iterator<Item = &ExaminedMember> {
        self.members.iter().filter(|member| !member.listed.member.is_learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.members.iter().any(ExaminedMember::reaches_quorum)
    }

    pub fn has_alarm(&self, kind: AlarmType) -> bool {
        self.alarms.iter().flatten().flatten().any(|raised| raised.alarm() == kind)
    }

    /// Whether the member answers this machine, or another member reports a connection to it.
    pub fn is_running(&self, member: &ExaminedMember) -> bool {
        member.answer().is_some() || self.members.iter().any(|other| other.reaches(member) == Some(true))
    }

    /// The members that cannot call this one, though it is running.
    pub fn cut_off_from(&self, member: &ExaminedMember) -> Vec<&ExaminedMember> {
        if member.answer().is_none() {
            return Vec::new();
        }
        self.members.iter().filter(|other| other.reaches(member) == Some(false)).collect()
    }

    fn has_broken_link(&self) -> bool {
        self.members.iter().any(|member| !self.cut_off_from(member).is_empty())
    }

    fn has_link_to_silent_member(&self) -> bool {
        self.members.iter().any(|member| member.answer().is_none() && self.is_running(member))
    }

    /// Fetches each answering member's metrics. One of the given `endpoints` is used for the member whose id
    /// its metrics name. The other members are asked at their client endpoints.
    async fn fetch_metrics(&mut self, context: &Context, endpoints: &[String]) {
        let given = join_all(endpoints.iter().map(|endpoint| metrics::fetch(context, endpoint))).await;
        let fetch = async |member: &mut ExaminedMember| {
            let Some(answer) = member.answer() else { return };
            let own = given.iter().flatten().find(|metrics| metrics.member_id() == Some(answer.id()));
            let metrics = match own {
                Some(own) => Ok(own.clone()),
                None => metrics::fetch(context, &answer.endpoint).await,
            };
            member.metrics = Some(metrics);
        };
        join_all(self.members.iter_mut().map(fetch)).await;
    }

    /// Asks the voters for their hashes at one revision. With a quorum that is the highest revision reported,
    /// since a member that has read through the quorum has every revision that any had before. Without a
    /// quorum it is the lowest, which all voters have reached.
    async fn ask_hashes(&mut self, context: &Context) {
        let has_quorum = self.has_quorum();
        let is_asked = |member: &ExaminedMember| {
            let is_voter = member.answer().is_some() && !member.listed.member.is_learner;
            // A damaged member would fail the call with Unavailable, which the client retries for long.
            is_voter && member.condition().trouble().is_none() && (member.reaches_quorum() || !has_quorum)
        };
        let asked = self.members.iter().filter(|member| is_asked(member));
        let revisions = asked.filter_map(ExaminedMember::answer).map(MemberStatus::revision);
        let revision = if has_quorum { revisions.max() } else { revisions.min() }.unwrap_or(0);
        let ask =
            async |member: &mut ExaminedMember| member.hash = Some(ask_hash(context, member, revision).await);
        join_all(self.members.iter_mut().filter(|member| is_asked(member)).map(ask)).await;
        self.hashed_revision = revision;
    }

    /// Asks for the auth revisions twice, and keeps them only if none changed in between.
    async fn ask_auth_revisions(&mut self, context: &Context) {
        let ask = async |member: &ExaminedMember| {
            let client = member.client(context).ok()?;
            if !member.reaches_quorum() {
                return None;
            }
            Some(client.auth_status().await.ok()?.auth_revision)
        };
        let first = join_all(self.members.iter().map(ask)).await;
        let second = join_all(self.members.iter().map(ask)).await;
        if first == second {
            for (member, revision) in self.members.iter_mut().zip(first) {
                member.steady_auth_revision = revision;
            }
        }
    }
}

impl ExaminedMember {
    pub fn answer(&self) -> Option<&MemberStatus> {
        self.listed.answer.as_ref().ok()
    }

    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()?.as_ref().ok()
    }

    pub fn is_retcd(&self) -> Option<bool> {
        self.metrics().map(|metrics| metrics.value("retcd_build_info").is_some())
    }

    pub fn condition(&self) -> ReportedCondition {
        let status = self.answer().map(|answer| &answer.status);
        ReportedCondition::of(status, self.metrics().or(self.metrics_without_status.as_ref()))
    }

    pub fn is_fenced(&self) -> bool {
        self.condition().fence.is_some()
    }

    pub fn reaches_quorum(&self) -> bool {
        matches!(self.read, Some(Ok(())))
    }

    /// Whether this member's calls to the other's peer URLs get through. `None` if its metrics are unknown,
    /// or if the other is the member itself.
    pub fn reaches(&self, other: &ExaminedMember) -> Option<bool> {
        let own_id = self.listed.member.id;
        let other_id = other.listed.member.id;
        let metrics = self.metrics().filter(|metrics| metrics.member_id() == Some(own_id))?;
        let remote = format!("{other_id:x}");
        let mut peers = metrics.by_label("etcd_network_active_peers", "Remote");
        (own_id != other_id).then(|| peers.any(|(peer, active)| peer == remote && active > 0.0))
    }

    fn client(&self, context: &Context) -> Result<Client> {
        let answer = self.listed.answer.as_ref().map_err(|cause| crate::Exit::Error.because(cause))?;
        context.connector.client_at(&answer.endpoint)
    }
}

/// Whether the member's db is so full that a defragmentation alone would not end the warning.
pub(super) fn is_crowded(member: &ExaminedMember) -> bool {
    let Some((answer, quota)) = with_quota(member) else { return false };
    let defragmented = Forecast::of(answer, None);
    percent(defragmented.bytes, quota) >= WARNING_PERCENT && !gets_below(defragmented, quota, WARNING_PERCENT)
}

/// The member's status and its quota in bytes, if both are known.
pub(super) fn with_quota(member: &ExaminedMember) -> Option<(&MemberStatus, u64)> {
    let answer = member.answer()?;
    Some((answer, quota_bytes(answer, member.metrics())?))
}
