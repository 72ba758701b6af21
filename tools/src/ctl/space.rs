//! `space reclaim`: the way out of NOSPACE.

use std::time::Duration;

use clap::Subcommand;
use retcd_client::pb::{AlarmType, CompactionRequest};
use retcd_client::{Client, Refusal};

use super::print::{self, Format};
use super::roll::{self, Answer, Called};
use super::{Context, metrics};
use crate::layout::human_bytes;
use crate::{Exit, Result};

/// For a compaction or a defragmentation, unless `--command-timeout` is given.
const PATIENCE: Duration = Duration::from_secs(1800);

/// Frees space in the members' dbs
#[derive(Subcommand)]
pub(super) enum Space {
    /// Compacts, defragments each member with the leader last, and lifts the NOSPACE alarm
    Reclaim {
        /// Keep this many revisions of history. Watchers that are further behind must list again
        #[arg(long, default_value_t = 0, value_name = "REVISIONS")]
        keep: u32,
    },
}

impl Space {
    pub async fn run(self, context: &Context) -> Result {
        let Space::Reclaim { keep } = self;
        if context.printer.format != Format::Simple {
            return Err(Exit::Unsupported.because("space reclaim prints only the simple format"));
        }
        let (roll, mut voters, mut obstacles) = (roll::call(context).await?, Vec::new(), Vec::new());
        for called in &roll {
            match &called.answer {
                Ok(answer) if !called.member.is_learner => voters.push((called, answer)),
                Ok(_) => {
                    print::line(format_args!("Skipped {}: a learner takes no such request", called.name()))?
                }
                Err(cause) => obstacles.push(format!("{} does not answer ({cause})", called.name())),
            }
        }
        // etcd serves nothing while it defragments, and the leader's pause is felt most.
        voters.sort_by_key(|(_, answer)| answer.leads());
        let Some((_, leader)) = voters.last() else { return Err(Exit::Error.because("no voter answers")) };
        let revision = leader.revision() - i64::from(keep);
        compact(&patient(context, leader)?, revision).await?;
        for (called, answer) in voters {
            obstacles.extend(defragment(context, called, answer, revision).await?);
        }
        // Only now, since other members may have raised theirs meanwhile.
        let alarms = context.client()?.alarm_list().await?.alarms;
        let alarms = Vec::from_iter(alarms.into_iter().filter(|raised| raised.alarm() == AlarmType::Nospace));
        if !obstacles.is_empty() {
            let left = if alarms.is_empty() { "not all is reclaimed" } else { "the NOSPACE alarm stays" };
            return Err(Exit::Error.because(format_args!("{left}: {}", obstacles.join("; "))));
        }
        for raised in alarms {
            context.client()?.alarm_disarm(raised).await?;
            print::line(format_args!("Lifted the NOSPACE alarm of member {:x}", raised.member_id))?;
        }
        Ok(())
    }
}

fn patient(context: &Context, member: &Answer) -> Result<Client> {
    let connector = &context.connector;
    Ok(connector.client_at(&member.endpoint)?.with_timeout(connector.command_timeout.unwrap_or(PATIENCE)))
}

async fn compact(leader: &Client, revision: i64) -> Result {
    if revision < 1 {
        return print::line("There is no history older than what is to be kept");
    }
    match leader.send(CompactionRequest { revision, physical: true }).await {
        Ok(_) => print::line(format_args!("Compacted the history before revision {revision}")),
        Err(error) if error.refusal() == Some(Refusal::Compacted) => {
            print::line(format_args!("The history before revision {revision} is compacted already"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Gives what keeps this member from having room, if anything does.
async fn defragment(
    context: &Context,
    called: &Called,
    before: &Answer,
    revision: i64,
) -> Result<Option<String>> {
    let (member, name) = (patient(context, before)?, called.name());
    if revision >= 1 && !before.leads() {
        wait_for_compaction(context, before).await;
    }
    let after = match member.defragment().await {
        Ok(_) => member.status().await,
        Err(error) => Err(error),
    };
    let after = match after {
        Ok(status) => Answer { status, ..before.clone() },
        Err(error) => return Ok(Some(format!("{name} was not defragmented ({error})"))),
    };
    let [from, to] = [before, &after].map(|answer| human_bytes(answer.status.db_size as u64));
    print::line(format_args!("Defragmented {name} from {from} to {to}"))?;
    let quota = metrics::quota_bytes(&after, metrics::fetch(context, &after.endpoint).await.ok().as_ref());
    let describe = |quota| {
        let quota = human_bytes(quota);
        format!(
            "{name} still fills {to} of its {quota}: delete keys and run this again, or raise --quota-backend-bytes"
        )
    };
    Ok(quota.filter(|&quota| after.status.db_size as u64 >= quota / 100 * 98).map(describe))
}

/// Only the member that was asked says when the rows are gone. The others show it by no longer shrinking.
async fn wait_for_compaction(context: &Context, member: &Answer) {
    let mut least = i64::MAX;
    while let Ok(now) = roll::ask(context, &member.endpoint).await
        && now.status.db_size_in_use < least
    {
        least = now.status.db_size_in_use;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
