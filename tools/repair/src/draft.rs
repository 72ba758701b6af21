//! Writing a new data dir.

use std::ops::Range;
use std::time::SystemTime;

use prost::Message;
use retcd_bolt::{Db, Options};
use retcd_core::{Bump, Cluster, DataDir, Identity, ROOT, Replay, Resumed, hash_password};
use retcd_formats::raftpb::HardState;
use retcd_formats::schema::{self, Bucket};
use retcd_formats::{ClusterId, Member, MemberId, Roster, authpb, decode};
use retcd_mvcc::{Committer, Edits};

use crate::base::Base;
use crate::{Error, Evidence, Origin, Result, Route, membership};

/// How much of the log is applied between commits, which bounds the memory taken.
const BATCH_BYTES: usize = 16 << 20;
/// Added to the term when the last one is unknown. Clients such as Patroni shun a member whose term fell.
const TERM_MARGIN: u64 = 1000;

/// A db with the log applied, and changes that wait to be made as its new log is written.
pub struct Draft<'a> {
    pub identity: Identity,
    pub cluster: Cluster,
    pub revision: i64,
    pub term: u64,
    evidence: &'a Evidence,
    dir: &'a DataDir,
    committer: Committer,
    edits: Edits,
    /// Entries that go into the new log unapplied, for a quorum to decide on.
    undecided: Range<u64>,
}

impl<'a> Draft<'a> {
    /// `dir` must be empty. A member that will be alone must take the `whole_log`: others may have
    /// acknowledged entries that it does not know to be committed.
    pub fn new(
        evidence: &'a Evidence,
        route: &Route,
        identity: Identity,
        dir: &'a DataDir,
        whole_log: bool,
    ) -> Result<Draft<'a>> {
        let (disk, path, base) = (dir.disk(), dir.snaps().db_path(), &route.base);
        disk.create_dir_all(dir.snaps().path())?;
        let copy = Db::open_on(&**disk, &path, Options::default().create(true).store_freelist(false))?;
        base.db.tables.clone().into_tx().compact_into(&copy, retcd_mvcc::FILL_PERCENT)?;
        // Beside a running member, the pages may have been reused since they were judged.
        if base.origin == Origin::Db
            && let Err(flaws) = Base::judge(Origin::Db, copy.read(), &path)?
        {
            return Err(Error::Impossible(format!(
                "the db changed as it was read ({}); try again",
                flaws[0].what
            )));
        }
        drop(copy);

        let mut committer = Committer::open(disk.clone(), &path)?;
        let cluster = membership::as_of(evidence, &base.db)?;
        let mut replay = Replay::new(committer.committed().clone(), cluster, &evidence.settings())?;
        let (last, mut bytes) = (if whole_log { route.reach } else { route.decided }, 0);
        evidence.for_each_entry(base.applied() + 1..last + 1, |entry| {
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

        let known = evidence.term().max(base.db.applied.term.unwrap_or(0)).max(1);
        let term = known.saturating_add(if evidence.remembers_promises() { 0 } else { TERM_MARGIN });
        let (revision, edits, undecided) =
            (offline_store.revision(), Edits::default(), last + 1..route.reach + 1);
        Ok(Draft { identity, cluster, revision, term, evidence, dir, committer, edits, undecided })
    }

    /// Raises the revision and compacts there, so that no client takes the new history for the old.
    /// Without a `count` it goes by the clock. Returns the count, and 0 leaves all as it is.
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
        if self.cluster.roster.members.len() > 1 {
            let index = self.committer.committed().applied.index;
            let term = self.evidence.log.state.term(index).unwrap_or(0);
            self.identity.cluster = bump.mix_into(self.identity.cluster, &[index, term]);
        }
        Ok(count)
    }

    /// Members refuse all that comes with another cluster id.
    pub fn leave_cluster(&mut self) {
        self.identity.cluster = ClusterId(fastrand::u64(1..));
    }

    /// Makes it the only member of a new cluster.
    pub fn isolate(&mut self, member: Member) {
        self.leave_cluster();
        self.identity.member = member.id;
        self.cluster.roster = Roster { version: self.cluster.roster.version, ..Roster::of([member]) };
    }

    /// The others count as removed, so that they are turned away if they come back.
    pub fn keep_members(&mut self, kept: &[MemberId]) {
        let roster = &mut self.cluster.roster;
        let known = roster.members.keys().chain(&roster.voters).chain(&roster.learners);
        let others = Vec::from_iter(known.copied().filter(|id| !kept.contains(id)));
        for id in others {
            roster.remove(id);
        }
        if roster.voters.is_empty() && roster.members.contains_key(&self.identity.member) {
            roster.promote(self.identity.member);
        }
    }

    /// Returns how many there were.
    pub fn clear_alarms(&mut self) -> Result<usize> {
        let alarms = self.committer.committed().tables.rows(Bucket::Alarm, |alarm, _| Ok(alarm.to_vec()))?;
        alarms.iter().for_each(|alarm| self.edits.delete(Bucket::Alarm, alarm.clone()));
        Ok(alarms.len())
    }

    pub fn set_root_password(&mut self, password: &str, salt: [u8; 16]) -> Result<()> {
        let tables = &self.committer.committed().tables;
        let users = tables.rows(Bucket::AuthUsers, |_, user| decode::<authpb::User>("a user", user))?;
        let root = users.into_iter().find(|user| user.name == ROOT.as_bytes()).ok_or_else(|| {
            Error::Impossible(
                "there is no user root, so authentication is off and needs no password".to_owned(),
            )
        })?;
        let password = hash_password(password, self.evidence.settings().bcrypt_cost, salt).into();
        let root = authpb::User { password, options: Some(Default::default()), ..root };
        self.edits.put(Bucket::AuthUsers, ROOT, root.encode_to_vec());
        // That voids signed tokens. But members must agree on the counter at every entry.
        if self.cluster.roster.members.len() == 1 {
            let revision = tables.get(schema::AUTH_REVISION, schema::parse_u64)?.unwrap_or(0);
            self.edits.set(schema::AUTH_REVISION, revision.wrapping_add(1).to_be_bytes());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Draft { identity, cluster, term, evidence, dir, committer, edits, undecided, .. } = self;
        let (log, applied) = (&evidence.log.state, committer.committed().applied);
        if applied.index == 0 || cluster.member(identity.member).is_none() {
            let member = identity.member;
            return Err(Error::Impossible(format!(
                "no file has member {member} in its cluster; empty the data dir, and add the member again"
            )));
        }
        let entry_term = log.term(applied.index).or(applied.term).filter(|term| *term > 0).unwrap_or(term);
        let keeps_vote = term == log.hard_state.term() && Some(identity) == evidence.identity();
        let vote = if keeps_vote { log.hard_state.vote() } else { 0 };
        let mut entries = Vec::new();
        evidence.log.for_each_entry(undecided, |entry| {
            entries.push(entry);
            Ok::<(), Error>(())
        })?;
        let hard_state = HardState { term: Some(term), vote: Some(vote), commit: Some(applied.index) };
        let resumed = Resumed { identity, cluster, entry_term, hard_state, entries };
        Ok(resumed.write_around(committer, edits, dir, &evidence.settings())?)
    }
}
