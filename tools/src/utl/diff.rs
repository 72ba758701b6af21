//! The `diff` command, which shows how two members or backups differ, and at which revision their histories
//! part. Values are compared by their hashes, so none is kept in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::Args;
use retcd_core::MemberContents;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{KeyValueRef, Member, Revision};
use retcd_mvcc::{KeyMap, OfflineStore, StoreFault};
use sha2::{Digest, Sha256};

use super::Globals;
use super::input::{InputPath, resolve};
use super::keys::{OwnedKeyRange, facts};
use super::output::Output;
use super::progress::with_progress;
use crate::value::{Record, Style, Value};
use crate::{Exit, Failure, Result};

/// Compares two members or backups. Exits with 0 if they agree, 1 if not, and 2 if it cannot tell
#[derive(Args)]
pub(super) struct Diff {
    /// A data dir, a db or a backup
    a: PathBuf,
    /// Another
    b: PathBuf,
    /// Compare both as of this revision. Only keys have a history, so nothing else is compared then
    #[arg(long, default_value_t = 0)]
    rev: i64,
    /// As --wal-dir is for A
    #[arg(long, value_name = "DIR")]
    wal_dir_b: Option<PathBuf>,
}

/// Half a SHA-256, which stands for a value so that none need be kept in memory.
type Fingerprint = [u8; 16];

/// What is compared of a key. `fields` holds neither its name nor its value.
#[derive(PartialEq)]
struct KeySummary {
    fields: KeyValueRef<'static>,
    value: Fingerprint,
}

/// The keys of one side at one revision. A key that has been deleted maps to `None`.
type KeySummaries = KeyMap<Option<KeySummary>>;

/// How the histories of the two sides relate.
#[derive(Clone, Copy, PartialEq)]
enum Histories {
    /// They agree as far as both go.
    Agree,
    /// They first differ at this revision.
    PartAt(Revision),
    /// They differ already at the oldest revision that both still have.
    PartBy(Revision),
    /// One was compacted beyond the other's end.
    DoNotOverlap,
}

/// Prints the differences, and remembers whether there was one.
struct DiffPrinter<'a> {
    out: &'a mut Output,
    has_differences: bool,
}

impl Diff {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let mut report = DiffPrinter { out, has_differences: false };
        match self.compare(globals, &mut report) {
            // A difference decides the exit code, even if a reader such as `head` has closed the pipe.
            Ok(()) | Err(Failure { exit: Exit::Early, .. }) if report.has_differences => {
                Err(Exit::Error.silently())
            }
            Err(failure) if failure.exit == Exit::Error => Err(Exit::COULD_NOT_LOOK.because(failure.message)),
            other => other,
        }
    }

    fn compare(&self, globals: &Globals, report: &mut DiffPrinter) -> Result {
        let read = |path, wal_dir: Option<&Path>| InputPath::recognise(path, wal_dir)?.read();
        let a = read(&self.a, globals.wal_dir.as_deref())?;
        let b = read(&self.b, self.wal_dir_b.as_deref())?;
        let revisions =
            [resolve(&a.offline_store, Revision(self.rev))?, resolve(&b.offline_store, Revision(self.rev))?];
        let bytes =
            a.offline_store.reader().size_bytes().saturating_add(b.offline_store.reader().size_bytes());
        let (histories, states) = with_progress("Comparing", bytes.saturating_mul(3), || {
            let last = revisions[0].min(revisions[1]);
            let histories = Histories::compare([&a.offline_store, &b.offline_store], last)?;
            let states = [state(&a.offline_store, revisions[0])?, state(&b.offline_store, revisions[1])?];
            Ok::<_, StoreFault>((histories, states))
        })?;

        report.keys(&states)?;
        if self.rev <= 0 {
            report.tables([&a.offline_store, &b.offline_store])?;
            report.members([&a, &b])?;
        }
        report.histories(histories, revisions)
    }
}

impl Histories {
    fn compare([a, b]: [&OfflineStore; 2], last: Revision) -> Result<Histories, StoreFault> {
        let floor = a.compacted().max(b.compacted());
        if floor > last {
            return Ok(Histories::DoNotOverlap);
        }
        if floor > Revision::ZERO && differing_keys(&[state(a, floor)?, state(b, floor)?]).next().is_some() {
            return Ok(Histories::PartBy(floor));
        }
        let a = rows_between(a, floor, last)?;
        let b = rows_between(b, floor, last)?;
        let common = a.iter().zip(&b).take_while(|(a, b)| a == b).count();
        let first = [a.get(common), b.get(common)].into_iter().flatten().map(|(revision, _)| *revision).min();
        Ok(first.map_or(Histories::Agree, Histories::PartAt))
    }
}

impl DiffPrinter<'_> {
    fn keys(&mut self, states: &[KeySummaries; 2]) -> Result {
        let mut keys = Vec::from_iter(differing_keys(states));
        keys.sort_unstable();
        for key in keys {
            let [a, b] = states.each_ref().map(|state| live(state, key));
            let same_value = a.zip(b).map(|(a, b)| a.value == b.value);
            let name = Record::default().with("key", key).with_some("same_value", same_value);
            let sides = [a, b].map(|side| side.map(|summary| facts(&summary.fields).into()));
            self.difference("key", name, sides)?;
        }
        Ok(())
    }

    fn tables(&mut self, [a, b]: [&OfflineStore; 2]) -> Result {
        for (kind, bucket, message) in [
            ("lease", EtcdBucket::Lease, "leasepb.Lease"),
            ("user", EtcdBucket::AuthUsers, "authpb.User"),
            ("role", EtcdBucket::AuthRoles, "authpb.Role"),
        ] {
            let tables = [a.table(bucket)?, b.table(bucket)?];
            for (key, rows) in differing(&tables) {
                let decode = |offline_store: &OfflineStore, row: Option<&Vec<u8>>| {
                    let record =
                        row.map(|row| Record::decode(message, row, Style::Inspection).map(Value::from));
                    record.transpose().map_err(|cause| offline_store.reader().bad_row(bucket, key, cause))
                };
                self.difference(kind, Record::default(), [decode(a, rows[0])?, decode(b, rows[1])?])?;
            }
        }
        let is_enabled = |offline_store: &OfflineStore| {
            offline_store
                .table(EtcdBucket::Auth)
                .map(|auth| auth.get(schema::AUTH_ENABLED.key).is_some_and(|flag| flag == &[1]))
        };
        match [is_enabled(a)?, is_enabled(b)?] {
            [a, b] if a == b => Ok(()),
            sides => self.difference("auth_enabled", Record::default(), sides.map(|side| Some(side.into()))),
        }
    }

    fn members(&mut self, sides: [&MemberContents; 2]) -> Result {
        let describe = |member: &Member| {
            let urls = |urls: &[String]| Value::List(urls.iter().map(|url| url.as_str().into()).collect());
            Record::default()
                .with("name", member.attributes.name.as_str())
                .with("peer_urls", urls(&member.peer_urls))
                .with("client_urls", urls(&member.attributes.client_urls))
                .with("is_learner", member.is_learner)
        };
        let memberships = sides.map(|side| side.cluster.membership.members.clone());
        for (id, members) in differing(&memberships) {
            let sides = members.map(|member| member.map(|member| describe(member).into()));
            self.difference("member", Record::default().with("id", Value::id(id.0)), sides)?;
        }
        Ok(())
    }

    fn histories(&mut self, histories: Histories, [a, b]: [Revision; 2]) -> Result {
        self.has_differences |= histories != Histories::Agree || a != b;
        let (verdict, revision, sentence) = match histories {
            Histories::Agree => ("agree_through", Some(a.min(b)), "agree through revision"),
            Histories::PartAt(first) => ("part_at", Some(first), "part at revision"),
            Histories::PartBy(floor) => {
                ("part_by", Some(floor), "part at or before the compaction at revision")
            }
            Histories::DoNotOverlap => ("do_not_overlap", None, "have no revision in common"),
        };
        if self.out.is_json() {
            let record = Record::default().with("a", a.0).with("b", b.0).with("verdict", verdict);
            return self.out.record_of_kind(
                "history",
                record.with_some("revision", revision.map(|revision| revision.0)),
            );
        }
        let revision = revision.map(|revision| format!(" {revision}")).unwrap_or_default();
        self.out
            .line(format_args!("A is at revision {a} and B at {b}. Their histories {sentence}{revision}."))
    }

    fn difference(&mut self, kind: &str, name: Record, [a, b]: [Option<Value>; 2]) -> Result {
        self.has_differences = true;
        self.out.record_of_kind(
            kind,
            name.with("a", a.unwrap_or(Value::Null)).with("b", b.unwrap_or(Value::Null)),
        )
    }
}

fn state(offline_store: &OfflineStore, revision: Revision) -> Result<KeySummaries, StoreFault> {
    offline_store.describe_keys(OwnedKeyRange::with_prefix(None).range(), revision, |row| KeySummary {
        fields: KeyValueRef { key: &[], value: &[], ..row.fields },
        value: fingerprint(&[row.fields.value]),
    })
}

fn live<'a>(state: &'a KeySummaries, key: &[u8]) -> Option<&'a KeySummary> {
    state.get(key)?.as_ref()
}

fn differing_keys([a, b]: &[KeySummaries; 2]) -> impl Iterator<Item = &[u8]> {
    let in_a = a.iter().filter(|(key, summary)| summary.as_ref() != live(b, key));
    let only_in_b = b.iter().filter(|(key, summary)| summary.is_some() && a.get(key).is_none());
    in_a.chain(only_in_b).map(|(key, _)| key)
}

/// Each key whose values differ between two maps, with both values.
fn differing<K: Ord, V: PartialEq>(
    sides: &[BTreeMap<K, V>; 2],
) -> impl Iterator<Item = (&K, [Option<&V>; 2])> {
    let keys = BTreeSet::from_iter(sides.iter().flat_map(BTreeMap::keys));
    keys.into_iter().map(|key| (key, sides.each_ref().map(|side| side.get(key)))).filter(|(_, [a, b])| a != b)
}

/// The revision and the fingerprint of each row above `floor`, up to `last`.
fn rows_between(
    offline_store: &OfflineStore,
    floor: Revision,
    last: Revision,
) -> Result<Vec<(Revision, Fingerprint)>, StoreFault> {
    let mut rows = Vec::new();
    offline_store.for_each_row(|row| {
        if floor < row.main() && row.main() <= last {
            rows.push((row.main(), fingerprint(&[&row.key.encode(), row.encoded])));
        }
        Ok::<(), StoreFault>(())
    })?;
    Ok(rows)
}

fn fingerprint(parts: &[&[u8]]) -> Fingerprint {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    std::array::from_fn(|index| digest[index])
}
