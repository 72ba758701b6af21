//! Estimates how large a db would be after a compaction and a defragmentation. No member reports that, so the
//! rows that would stay are read through the API and measured.

use prost::Message;
use retcd_client::{Client, Get, Keys, Refusal, Watch};
use retcd_formats::{authpb, leasepb};
use retcd_repair::SizeEstimate;

use super::member_status::MemberStatus;

/// A db that fills this much of its quota raises the alarm again almost at once.
pub(super) const FULL_PERCENT: u64 = 95;
/// `doctor` warns of a db that fills this much of its quota.
pub(super) const WARNING_PERCENT: u64 = 80;
/// The smallest share of a db that is worth freeing. A smaller gain does not justify losing the history.
const GAIN_PERCENT_MIN: u64 = 5;
const PAGE_BYTES_WANTED: usize = 8 << 20;
const FIRST_PAGE_KEYS: i64 = 16;
const PAGE_KEYS_MAX: i64 = 2048;
/// The TTL assumed for every lease, since asking would take a call for each. It encodes in two bytes, and
/// most TTLs take one to three.
const USUAL_TTL_SECS: i64 = 3600;
/// The length of a bcrypt hash. The API does not give out the hashes, so they cannot be measured.
const PASSWORD_HASH_BYTES: usize = 60;

/// The size of one member's db now, and after its space has been reclaimed.
#[derive(Clone, Copy)]
pub(super) struct Forecast {
    pub bytes: u64,
    pub bytes_in_use: u64,
    pub bytes_after: u64,
}

impl Forecast {
    /// `kept_bytes` is from [`measure`], or `None` if no history is dropped.
    pub fn of(member: &MemberStatus, kept_bytes: Option<u64>) -> Forecast {
        let in_use = member.status.db_size_in_use as u64;
        let bytes_after = kept_bytes.map_or(in_use, |kept| kept.min(in_use));
        Forecast { bytes: member.status.db_size as u64, bytes_in_use: in_use, bytes_after }
    }

    /// Whether the compaction adds enough to what a defragmentation alone would gain.
    pub fn is_history_worthwhile(self) -> bool {
        percent(self.bytes_in_use - self.bytes_after, self.bytes) >= GAIN_PERCENT_MIN
    }

    /// Whether the db shrinks enough in all.
    pub fn is_worthwhile(self) -> bool {
        percent(self.bytes.saturating_sub(self.bytes_after), self.bytes) >= GAIN_PERCENT_MIN
    }
}

pub(super) fn percent(part: u64, whole: u64) -> u64 {
    part.saturating_mul(100) / whole.max(1)
}

/// The size of a db with the leases, the accounts, the keys as of revision `oldest`, and their history from
/// there to `newest`. `None` if the history before a later revision is gone already. It reads each
/// of those rows once.
pub(super) async fn measure(member: &Client, oldest: i64, newest: i64) -> retcd_client::Result<Option<u64>> {
    let mut size_estimate = SizeEstimate::default();
    let measured = async {
        add_keys(member, oldest, &mut size_estimate).await?;
        add_leases(member, &mut size_estimate).await?;
        add_users(member, &mut size_estimate).await?;
        add_roles(member, &mut size_estimate).await?;
        add_history(member, oldest, newest, &mut size_estimate).await
    };
    match measured.await {
        Ok(()) => Ok(Some(size_estimate.db_bytes())),
        Err(error) if error.refusal() == Some(Refusal::Compacted) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Adds all keys as of `revision`. etcd builds each response in memory, so the pages begin small and grow
/// only while the values are small.
async fn add_keys(
    member: &Client,
    revision: i64,
    size_estimate: &mut SizeEstimate,
) -> retcd_client::Result<()> {
    let mut rest = Keys::all();
    let mut limit = FIRST_PAGE_KEYS;
    loop {
        let page = member.send(Get::new(rest).revision(revision).limit(limit)).await?;
        for pair in &page.kvs {
            size_estimate.add(pair.encoded_len());
        }
        let Some(last) = page.kvs.last().filter(|_| page.more) else { return Ok(()) };
        rest = Keys::starting_at([&last.key[..], b"\0"].concat());
        limit = if page.encoded_len() < PAGE_BYTES_WANTED { limit * 2 } else { limit / 2 };
        limit = limit.clamp(1, PAGE_KEYS_MAX);
    }
}

async fn add_leases(member: &Client, size_estimate: &mut SizeEstimate) -> retcd_client::Result<()> {
    let leases = member.lease_list().await?.leases;
    size_estimate.add_bucket(leases.iter().map(|lease| {
        let row = leasepb::Lease { id: lease.id, ttl: USUAL_TTL_SECS, ..Default::default() };
        (size_of_val(&lease.id), row.encoded_len())
    }));
    Ok(())
}

async fn add_users(member: &Client, size_estimate: &mut SizeEstimate) -> retcd_client::Result<()> {
    let mut rows = Vec::new();
    for name in member.user_list().await?.users {
        let roles = match member.user_get(&name).await {
            Ok(user) => user.roles,
            // The user has been deleted since it was listed.
            Err(error) if error.refusal() == Some(Refusal::UserNotFound) => continue,
            Err(error) => return Err(error),
        };
        let row = authpb::User {
            name: name.into(),
            password: vec![0; PASSWORD_HASH_BYTES].into(),
            roles: roles.into_iter().map(Into::into).collect(),
            options: Some(Default::default()),
        };
        rows.push((row.name.len(), row.encoded_len()));
    }
    size_estimate.add_bucket(rows);
    Ok(())
}

async fn add_roles(member: &Client, size_estimate: &mut SizeEstimate) -> retcd_client::Result<()> {
    let mut rows = Vec::new();
    for name in member.role_list().await?.roles {
        let key_permission = match member.role_get(&name).await {
            Ok(role) => role.perm,
            // The role has been deleted since it was listed.
            Err(error) if error.refusal() == Some(Refusal::RoleNotFound) => continue,
            Err(error) => return Err(error),
        };
        let row = authpb::Role { name: name.into(), key_permission };
        rows.push((row.name.len(), row.encoded_len()));
    }
    size_estimate.add_bucket(rows);
    Ok(())
}

/// Adds the changes after revision `after`, up to `newest`. Every revision since the last compaction has an
/// event, so the watch is sure to reach `newest`.
async fn add_history(
    member: &Client,
    after: i64,
    newest: i64,
    size_estimate: &mut SizeEstimate,
) -> retcd_client::Result<()> {
    if after >= newest {
        return Ok(());
    }
    let mut watcher = member.watch(Watch::new(Keys::all()).start_revision(after + 1)).await?;
    let mut reached = after;
    while reached < newest {
        for pair in watcher.message().await?.events.into_iter().filter_map(|event| event.kv) {
            size_estimate.add(pair.encoded_len());
            reached = pair.mod_revision;
        }
    }
    Ok(())
}

/// Whether the gain is worth having, and leaves the db below this share of its quota.
pub(super) fn gets_below(forecast: Forecast, quota: u64, percent_max: u64) -> bool {
    forecast.is_worthwhile() && percent(forecast.bytes_after, quota) < percent_max
}
