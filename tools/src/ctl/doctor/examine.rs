//! Gathering what there is to know of each member.

use futures_util::future::join_all;
use retcd_client::Refusal;
use retcd_client::pb::{AlarmMember, HashKvResponse};
use retcd_config::Url;
use retcd_net::SocketOptions;
use retcd_tls::{Connector, Dialing};
use tokio::time::timeout;

use crate::Result;
use crate::ctl::Context;
use crate::ctl::metrics::{self, Metrics};
use crate::ctl::roll::{self, Answer, Called};

pub(super) struct Cluster {
    pub members: Vec<Examined>,
    /// They can be listed only with a quorum, so the error says why there is none.
    pub alarms: Result<Vec<AlarmMember>, String>,
    /// The newest that every voter which answers has.
    pub hashed_revision: i64,
}

pub(super) struct Examined {
    pub called: Called,
    /// Neither is asked of a member that is down, nor a hash of a learner.
    pub metrics: Option<Result<Metrics, String>>,
    pub hash: Option<Result<HashKvResponse, String>>,
    /// Its auth revision, if no member's changed while they were being asked.
    pub steady_auth_revision: Option<u64>,
    /// Each of its TLS URLs that can be reached from here, and the days left to its certificate.
    pub certificates: Vec<(String, i32)>,
}

pub(super) async fn examine(context: &Context) -> Result<Cluster> {
    let roll = roll::call(context).await?;
    let voters = roll.iter().filter(|called| !called.member.is_learner).flat_map(|called| &called.answer);
    let hashed_revision = voters.clone().map(Answer::revision).min().unwrap_or(0);
    let alarms = match voters.max_by_key(|answer| answer.leads()) {
        Some(voter) => context
            .connector
            .client_at(&voter.endpoint)?
            .alarm_list()
            .await
            .map_err(|error| error.to_string()),
        None => Err("no voter answers".into()),
    };
    let mut members =
        join_all(roll.into_iter().map(|called| examine_one(context, called, hashed_revision))).await;
    // Each answer is linearizable, so it takes a quorum.
    if alarms.is_ok() {
        let auth_revisions = ask_auth_revisions(context, &members).await;
        if auth_revisions == ask_auth_revisions(context, &members).await {
            for (member, revision) in members.iter_mut().zip(auth_revisions) {
                member.steady_auth_revision = revision;
            }
        }
    }
    Ok(Cluster { members, alarms: alarms.map(|listed| listed.alarms), hashed_revision })
}

async fn ask_auth_revisions(context: &Context, members: &[Examined]) -> Vec<Option<u64>> {
    let ask = async |member: &Examined| {
        let answer = member.answer().filter(|answer| !answer.status.is_learner)?;
        let status = context.connector.client_at(&answer.endpoint).ok()?.auth_status().await.ok()?;
        Some(status.auth_revision)
    };
    join_all(members.iter().map(ask)).await
}

async fn examine_one(context: &Context, called: Called, revision: i64) -> Examined {
    let urls = called.member.client_ur_ls.iter().chain(&called.member.peer_ur_ls);
    let days = urls.map(async |url| Some((url.clone(), days_left(context, url).await?)));
    let certificates = join_all(days).await.into_iter().flatten().collect();
    let Ok(answer) = &called.answer.clone() else {
        return Examined { called, metrics: None, hash: None, steady_auth_revision: None, certificates };
    };
    let hash = async {
        let member = context.connector.client_at(&answer.endpoint).map_err(|failure| failure.message)?;
        let hashed = match member.hash_kv(revision).await {
            // No member hashes at the very revision of its compaction, unless asked for its newest.
            Err(error) if error.refusal() == Some(Refusal::Compacted) => {
                let newest = member.hash_kv(0).await.ok();
                newest.filter(|newest| newest.header.unwrap_or_default().revision == revision).ok_or(error)
            }
            hashed => hashed,
        };
        hashed.map_err(|error| error.to_string())
    };
    let hash = if called.member.is_learner { None } else { Some(hash.await) };
    let metrics = Some(metrics::fetch(context, &answer.endpoint).await);
    Examined { called, metrics, hash, steady_auth_revision: None, certificates }
}

/// The certificate is not verified, so that one which has expired can be reported. Nothing is sent.
async fn days_left(context: &Context, url: &str) -> Option<i32> {
    let url = url.parse::<Url>().ok().filter(Url::is_tls)?;
    let dialing = Dialing { skips_verification: true, ..context.connector.access.dialing() };
    let look = async {
        let socket = SocketOptions::default().connect(&url).await.ok()?;
        retcd_tls::days_left(&Connector::for_http1(&dialing).ok()?.connect(socket, url.host()).await.ok()?)
            .ok()
    };
    timeout(context.connector.timeout(), look).await.ok()?
}

impl Examined {
    pub fn answer(&self) -> Option<&Answer> {
        self.called.answer.as_ref().ok()
    }

    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()?.as_ref().ok()
    }

    pub fn is_retcd(&self) -> Option<bool> {
        self.metrics().map(|metrics| metrics.value("retcd_build_info").is_some())
    }
}
