//! Writes a new data dir from a route.
//!
//! [`DirDraft::new`] copies the base and applies the log to the copy. The other methods collect changes, such
//! as a raised revision or fewer members. [`DirDraft::finish`] makes them, and writes the new log.

use std::ops::Range;
use std::time::SystemTime;

use prost::Message;
use retcd_bolt::{Db, Options};
use retcd_core::{Bump, Cluster, DataDir, Identity, ROOT, Replay, ResumedMember, hash_password};
use retcd_formats::raftpb::HardState;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{ClusterId, LogIndex, Member, MemberId, Membership, Revision, Term, authpb, decode};
use retcd_mvcc::{Committer, Edits};

use crate::base::Base;
use crate::{BaseOrigin, DirContents, Error, RepairRoute, Result, membership};

/// How much of the log is applied between commits, which bounds the memory taken.
const BATCH_BYTES: usize = 16 << 20;
/// Added to the term when the last one is unknown. Clients such as Patroni shun a member whose term fell.
const TERM_MARGIN: u64 = 1000;

/// A db with the log applied, and changes that wait to be made as its new log is written.
pub struct DirDraft<'a> {
    pub identity: Identity,
    pub cluster: Cluster,
    pub revision: Revision,
    pub term: Term,
    dir_contents: &'a DirContents,
    dir: &'a DataDir,
    committer: Committer,
    edits: Edits,
    /// Entries that go into the new log unapplied, for a quorum to decide on.
    undecided: Range<LogIndex>,
}

impl<'a> DirDraft<'a> {
    /// Copies the route's base into `dir`, which must be empty, and applies the log. With `whole_log` it also
    /// applies the entries that are not known to be committed. A member that will be alone needs that, since
    /// others may have acknowledged them.
    pub fn new(
        dir_contents: &'a DirContents,
        route: &RepairRoute,
        identity: Identity,
        dir: &'a DataDir,
        whole_log: bool,
    ) -> Result<DirDraft<'a>> {
        let base = &route.base;
        let mut committer = copy_base(base, dir)?;
        let cluster = membership::as_of(dir_contents, &base.db)?;
        let mut replay = Replay::new(committer.committed_db().clone(), cluster, &dir_contents.settings())?;
        let last = if whole_log { route.reach } else { route.decided };
        let mut bytes = 0;
        dir_contents.for_each_entry(base.applied() + 1..last + 1, |entry| {
            replay.apply(entry)?;
            bytes += entry.encoded_len();
            if bytes >= BATCH_BYTES {
                bytes = 0;
                replay.commit(&mut committer)?;
            }
            Ok(())
        })?;
        replay.commit(&mut committer)?;
        let (offline_store, cluster) = replay.finish()?;

        let known = dir_contents.term().max(base.db.applied.term.unwrap_or_default()).max(Term::FIRST);
        let term = known.later_by(if dir_contents.remembers_promises() { 0 } else { TERM_MARGIN });
        Ok(DirDraft {
            identity,
            cluster,
            revision: offline_store.revision(),
            term,
            dir_contents,
            dir,
            committer,
            edits: Edits::default(),
            undecided: last + 1..route.reach + 1,
        })
    }

    /// Raises the revision and compacts there, so that no client takes the new history for the old. Without a
    /// `count` it goes by the clock, and a count of 0 changes nothing. Returns the count that was used.
    pub fn bump_revision(&mut self, count: Option<u64>) -> Result<u64> {
        let revision = self.revision;
        let count = count.unwrap_or_else(|| Bump::count_at(SystemTime::now(), revision));
        if count == 0 {
            return Ok(0);
        }
        let too_far = || Error::Impossible(format!("the revision cannot go up from {revision} by {count}"));
        let bump = Bump::by(count, revision).ok_or_else(too_far)?;
        bump.add_to(&mut self.edits);
        self.revision = bump.revision();
        // Members that raise it by different counts, or at different entries, would hold different data.
        if self.cluster.membership.members.len() > 1 {
            let index = self.committer.committed_db().applied.index;
            let term = self.dir_contents.log.state.term(index).unwrap_or_default();
            self.identity.cluster = bump.mix_into(self.identity.cluster, Some((index, term)));
        }
        Ok(count)
    }

    /// Gives the member a random cluster id, so that the members of its old cluster refuse its messages.
    pub fn leave_cluster(&mut self) {
        self.identity.cluster = ClusterId(fastrand::u64(1..));
    }

    /// Makes `member` the only member of a new cluster.
    pub fn isolate(&mut self, member: Member) {
        self.leave_cluster();
        self.identity.member = member.id;
        self.cluster.membership =
            Membership { version: self.cluster.membership.version, ..Membership::of([member]) };
    }

    /// Removes all members but these. The others are recorded as removed, so that they are refused if they
    /// come back.
    pub fn keep_members(&mut self, kept: &[MemberId]) {
        let membership = &mut self.cluster.membership;
        let known = membership.members.keys().chain(&membership.voters).chain(&membership.learners);
        let others = Vec::from_iter(known.copied().filter(|id| !kept.contains(id)));
        for id in others {
            membership.remove(id);
        }
        if membership.voters.is_empty() && membership.members.contains_key(&self.identity.member) {
            membership.promote(self.identity.member);
        }
    }

    /// Clears all alarms, and returns how many there were.
    pub fn clear_alarms(&mut self) -> Result<usize> {
        let alarms =
            self.committer.committed_db().reader.rows(EtcdBucket::Alarm, |alarm, _| Ok(alarm.to_vec()))?;
        for alarm in &alarms {
            self.edits.delete(EtcdBucket::Alarm, alarm.clone());
        }
        Ok(alarms.len())
    }

    pub fn set_root_password(&mut self, password: &str, salt: [u8; 16]) -> Result<()> {
        let reader = &self.committer.committed_db().reader;
        let users = reader.rows(EtcdBucket::AuthUsers, |_, user| decode::<authpb::User>("a user", user))?;
        let root = users.into_iter().find(|user| user.name == ROOT.as_bytes()).ok_or_else(|| {
            Error::Impossible(
                "there is no user root, so authentication is off and needs no password".to_owned(),
            )
        })?;
        let password = hash_password(password, self.dir_contents.settings().bcrypt_cost, salt).into();
        let root = authpb::User { password, options: Some(Default::default()), ..root };
        self.edits.put(EtcdBucket::AuthUsers, ROOT, root.encode_to_vec());
        // Raising the auth revision makes signed tokens invalid. But members must agree on it at every entry,
        // so only a sole member raises it.
        if self.cluster.membership.members.len() == 1 {
            let revision = reader.get(schema::AUTH_REVISION, schema::parse_u64)?.unwrap_or(0);
            self.edits.set(schema::AUTH_REVISION, revision.wrapping_add(1).to_be_bytes());
        }
        Ok(())
    }

    /// Makes the collected changes to the db, and writes the snapshot and the log.
    pub fn finish(self) -> Result<()> {
        let DirDraft { identity, cluster, term, dir_contents, dir, committer, edits, undecided, .. } = self;
        let log = &dir_contents.log.state;
        let applied = committer.committed_db().applied;
        if applied.index == LogIndex::ZERO || cluster.member(identity.member).is_none() {
            let member = identity.member;
            return Err(Error::Impossible(format!(
                "no file has member {member} in its cluster; empty the data dir, and add the member again"
            )));
        }
        let entry_term =
            log.term(applied.index).or(applied.term).filter(|term| *term > Term::ZERO).unwrap_or(term);
        let keeps_vote = term == log.hard_state.raft_term() && Some(identity) == dir_contents.identity();
        let vote = if keeps_vote { log.hard_state.vote() } else { 0 };
        let mut entries = Vec::new();
        dir_contents.log.for_each_entry(undecided, |entry| {
            entries.push(entry);
            Ok::<(), Error>(())
        })?;
        let hard_state = HardState { term: Some(term.0), vote: Some(vote), commit: Some(applied.index.0) };
        let resumed = ResumedMember { identity, cluster, entry_term, hard_state, entries };
        Ok(resumed.write_around(committer, edits, dir, &dir_contents.settings())?)
    }
}

/// Writes a compacted copy of the base as the db of `dir`, and opens it.
fn copy_base(base: &Base, dir: &DataDir) -> Result<Committer> {
    let disk = dir.disk();
    let path = dir.snaps().db_path();
    disk.create_dir_all(dir.snaps().path())?;
    let copy = Db::open_on(&**disk, &path, Options::default().create(true).store_freelist(false))?;
    base.db.reader.clone().into_tx().compact_into(&copy, retcd_mvcc::FILL_PERCENT)?;
    // Beside a running member, the pages may have been reused since they were checked.
    if base.origin == BaseOrigin::Db
        && let Err(flaws) = Base::check(BaseOrigin::Db, copy.read(), &path)?
    {
        return Err(Error::Impossible(format!(
            "the db changed as it was read ({}); try again",
            flaws[0].what
        )));
    }
    drop(copy);
    Ok(Committer::open(disk.clone(), &path)?)
}
