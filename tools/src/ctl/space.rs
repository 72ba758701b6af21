//! The `space reclaim` command, which is the way out of a NOSPACE alarm. It first estimates the gain, and
//! changes nothing if a db would stay full. Otherwise it compacts if that helps, defragments each voter with
//! the leader last, and lifts the alarm.

use std::time::Duration;

use clap::Subcommand;
use retcd_client::pb::{AlarmMember, AlarmType, CompactionRequest};
use retcd_client::{Client, Refusal};

use super::forecast::{self, FULL_PERCENT, Forecast, percent};
use super::member_status::{self, ListedMember, MemberStatus};
use super::print::{self, OutputFormat};
use super::{Context, metrics};
use crate::layout::human_bytes;
use crate::{Exit, Result};

/// The timeout of a compaction or a defragmentation, unless `--command-timeout` is given.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(1800);
/// A defragmented db that fills this share of its quota still has no room. This is a little above
/// [`FULL_PERCENT`], so that a small error in the forecast does not keep the alarm raised.
const NO_ROOM_PERCENT: u64 = 98;
const MAKE_ROOM: &str = "delete keys or leases and run this again, or raise --quota-backend-bytes";

/// Frees space in the members' dbs
#[derive(Subcommand)]
pub(super) enum Space {
    /// Works out the gain. If that helps, it compacts, defragments each member, and lifts the NOSPACE alarm
    Reclaim {
        /// Keep this many revisions of history, or `all`. Watchers that are further behind must list again
        #[arg(long, default_value = "0", value_parser = revisions, value_name = "REVISIONS")]
        keep: i64,
        /// Say what would be gained, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

/// A voter that answers.
struct Voter<'a> {
    name: String,
    answer: &'a MemberStatus,
    /// The quota in bytes, or `None` if the member does not report it.
    quota: Option<u64>,
    forecast: Forecast,
}

impl Space {
    pub async fn run(self, context: &Context) -> Result {
        let Space::Reclaim { keep, dry_run } = self;
        if context.printer.format != OutputFormat::Simple {
            return Err(Exit::Unsupported.because("space reclaim prints only the simple format"));
        }
        let listed_members = member_status::ask_all(context, context.connector.timeout()).await?;
        let mut obstacles = Vec::new();
        let mut answering = answering_voters(&listed_members, &mut obstacles)?;
        // etcd serves nothing while it defragments, and the leader's pause is felt most, so the leader goes
        // last.
        answering.sort_by_key(|(_, answer)| answer.leads());
        let Some(&(_, leader)) = answering.last() else {
            return Err(Exit::Error.because("no voter answers"));
        };
        if answering.iter().all(|(_, answer)| answer.status.leader == 0) {
            return Err(
                Exit::Error.because("nothing was changed: no voter has a leader; run `retcdctl doctor`")
            );
        }
        // Without a quorum this fails within the usual timeout, where the steps that follow would wait long.
        let has_alarm = !space_alarms(context, leader).await?.is_empty();
        let revision = leader.revision() - keep;
        let voters = forecast_for(context, &answering, revision, leader.revision()).await?;
        require_room(&voters, has_alarm, keep)?;

        let compacts = voters.iter().any(Voter::needs_compaction);
        let defragments = compacts || voters.iter().any(Voter::needs_defragmentation);
        if !defragments {
            print::line("That gains too little, so the history is kept and no db is defragmented")?;
        } else if !compacts {
            print::line("A defragmentation gains nearly all of that, so the history is kept")?;
        }
        if compacts && !dry_run {
            compact(&long_timeout_client(context, leader)?, revision).await?;
        }
        if defragments && !dry_run {
            for voter in &voters {
                if let Some(obstacle) = defragment(context, voter, compacts).await? {
                    obstacles.push(obstacle);
                }
            }
        }
        // The alarms are listed again, since other members may have raised theirs meanwhile.
        let alarms = space_alarms(context, leader).await?;
        if !obstacles.is_empty() {
            let left = if alarms.is_empty() { "not all is reclaimed" } else { "the NOSPACE alarm stays" };
            return Err(Exit::Error.because(format_args!("{left}: {}", obstacles.join("; "))));
        }
        if dry_run {
            let alarm = if has_alarm { "; without it, the NOSPACE alarm would be lifted" } else { "" };
            return print::line(format_args!("Nothing was changed, because of --dry-run{alarm}"));
        }
        for raised in alarms {
            context.connector.client_at(&leader.endpoint)?.alarm_disarm(raised).await?;
            print::line(format_args!("Lifted the NOSPACE alarm of member {:x}", raised.member_id))?;
        }
        Ok(())
    }
}

impl Voter<'_> {
    /// Whether dropping the history gains enough, or the db would be full with it even after a
    /// defragmentation.
    fn needs_compaction(&self) -> bool {
        self.forecast.is_history_worthwhile() || self.is_full(self.forecast.bytes_in_use)
    }

    fn needs_defragmentation(&self) -> bool {
        self.forecast.is_worthwhile() || self.is_full(self.forecast.bytes)
    }

    fn is_full(&self, bytes: u64) -> bool {
        self.quota.is_some_and(|quota| percent(bytes, quota) >= FULL_PERCENT)
    }

    fn of_quota(&self) -> String {
        self.quota.map(|quota| format!(" of its {}", human_bytes(quota))).unwrap_or_default()
    }
}

fn revisions(text: &str) -> Result<i64, &'static str> {
    match text {
        "all" => Ok(i64::MAX),
        _ => text.parse().ok().filter(|count| *count >= 0).ok_or("give a number of revisions, or `all`"),
    }
}

/// The voters that gave a status. It prints a line for each learner, and adds an obstacle for each member that
/// does not answer.
fn answering_voters<'a>(
    listed_members: &'a [ListedMember],
    obstacles: &mut Vec<String>,
) -> Result<Vec<(&'a ListedMember, &'a MemberStatus)>> {
    let mut answering = Vec::new();
    for listed in listed_members {
        match &listed.answer {
            Ok(answer) if !listed.member.is_learner => answering.push((listed, answer)),
            Ok(_) => print::line(format_args!("Skipped {}: a learner takes no such request", listed.name()))?,
            Err(cause) => obstacles.push(format!("{} does not answer ({cause})", listed.name())),
        }
    }
    Ok(answering)
}

async fn space_alarms(context: &Context, member: &MemberStatus) -> Result<Vec<AlarmMember>> {
    let alarms = context.connector.client_at(&member.endpoint)?.alarm_list().await?.alarms;
    Ok(alarms.into_iter().filter(|raised| raised.alarm() == AlarmType::Nospace).collect())
}

/// Estimates and prints how large each db would be with its history from `oldest` on. The rows are read from
/// the first member only.
async fn forecast_for<'a>(
    context: &Context,
    answering: &[(&ListedMember, &'a MemberStatus)],
    oldest: i64,
    newest: i64,
) -> Result<Vec<Voter<'a>>> {
    let mut kept_bytes = None;
    if oldest >= 1 {
        kept_bytes =
            forecast::measure(&long_timeout_client(context, answering[0].1)?, oldest, newest).await?;
    }
    let mut voters = Vec::new();
    for &(listed, answer) in answering {
        let metrics = metrics::fetch(context, &answer.endpoint).await.ok();
        let quota = metrics::quota_bytes(answer, metrics.as_ref());
        let voter = Voter { name: listed.name(), answer, quota, forecast: Forecast::of(answer, kept_bytes) };
        let [now, after] = [voter.forecast.bytes, voter.forecast.bytes_after].map(human_bytes);
        print::line(format_args!(
            "The db of {} takes {now}{}, and would take about {after}",
            voter.name,
            voter.of_quota()
        ))?;
        voters.push(voter);
    }
    Ok(voters)
}

/// Fails if a db would still be full, since its history would then be gone for nothing.
fn require_room(voters: &[Voter], has_alarm: bool, keep: i64) -> Result {
    let stays_full = |voter: &&Voter| match voter.quota {
        Some(_) => voter.is_full(voter.forecast.bytes_after),
        // The alarm is the only sign of its quota.
        None => has_alarm && !voter.forecast.is_worthwhile(),
    };
    let Some(full) = voters.iter().find(stays_full) else { return Ok(()) };
    Err(Exit::Error.because(format_args!(
        "nothing was changed{}: {} would still fill about {}{}; {}{MAKE_ROOM}",
        if has_alarm { ", and the NOSPACE alarm stays" } else { "" },
        full.name,
        human_bytes(full.forecast.bytes_after),
        full.of_quota(),
        if keep > 0 { "keep less history, " } else { "" },
    )))
}

/// A client of one member, with a timeout that is long enough for a compaction or a defragmentation.
fn long_timeout_client(context: &Context, member: &MemberStatus) -> Result<Client> {
    let connector = &context.connector;
    Ok(connector
        .client_at(&member.endpoint)?
        .with_timeout(connector.command_timeout.unwrap_or(RECLAIM_TIMEOUT)))
}

async fn compact(leader: &Client, revision: i64) -> Result {
    match leader.send(CompactionRequest { revision, physical: true }).await {
        Ok(_) => print::line(format_args!("Compacted the history before revision {revision}")),
        Err(error) if error.refusal() == Some(Refusal::Compacted) => {
            print::line(format_args!("The history before revision {revision} is compacted already"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Defragments one voter. Returns the reason why it still has no room, if there is one.
async fn defragment(context: &Context, voter: &Voter<'_>, was_compacted: bool) -> Result<Option<String>> {
    let Voter { name, answer: before, .. } = voter;
    let member = long_timeout_client(context, before)?;
    if was_compacted && !before.leads() {
        wait_for_compaction(context, before).await;
    }
    let after = match member.defragment().await {
        Ok(_) => member.status().await,
        Err(error) => Err(error),
    };
    let bytes = match after {
        Ok(status) => status.db_size as u64,
        Err(error) => return Ok(Some(format!("{name} was not defragmented ({error})"))),
    };
    let [from, to] = [voter.forecast.bytes, bytes].map(human_bytes);
    print::line(format_args!("Defragmented {name} from {from} to {to}"))?;
    let has_no_room = voter.quota.is_some_and(|quota| percent(bytes, quota) >= NO_ROOM_PERCENT);
    Ok(has_no_room.then(|| format!("{name} still fills {to}{}: {MAKE_ROOM}", voter.of_quota())))
}

/// Waits until the member's bytes in use stop falling. Only the member that was asked to compact reports when
/// the rows are gone, so this is the only sign from the others.
async fn wait_for_compaction(context: &Context, member: &MemberStatus) {
    let mut least = i64::MAX;
    while let Ok(now) = member_status::ask(context, &member.endpoint, context.connector.timeout()).await
        && now.status.db_size_in_use < least
    {
        least = now.status.db_size_in_use;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
