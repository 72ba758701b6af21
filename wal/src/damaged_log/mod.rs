//! Reads all that can be trusted in a log, however damaged it is, for the tools that explain and repair a
//! data dir. Nothing here writes.
//!
//! `items` turns a segment into frames and damage, `state` works out what those say, and `runs` remembers
//! where each entry is.

mod pieces;
mod runs;

use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::Disk;
use retcd_formats::{raftpb, walpb};

use self::pieces::{Piece, Pieces};
use self::runs::{Ordinal, Runs};
use crate::scan::{INDEX_MAX, was_abandoned};
use crate::segment::{Dir, SegmentName, segments};
use crate::{Content, Error, Result, TornTail};

/// Where a [`Scan`](crate::Scan) refuses a log, this steps over the damage and notes it. Entries stay
/// on disk until they are asked for.
#[derive(Debug)]
pub struct DamagedLog {
    dir: Dir,
    pub segments: Vec<SegmentFacts>,
    pub damages: Vec<Damage>,
    pub state: State,
    /// Set if the log was taken to end at a tear, as a start would take it.
    pub torn_tail: Option<TornTail>,
}

/// What was found in one segment.
#[derive(Clone, Debug)]
pub struct SegmentFacts {
    pub name: SegmentName,
    pub file_bytes: u64,
    /// The bytes up to the end of the segment's last good frame.
    pub used_bytes: u64,
    /// The lowest and highest index written to it.
    pub entries: Option<RangeInclusive<u64>>,
}

/// One piece of damage in a segment.
#[derive(Clone, Debug)]
pub struct Damage {
    pub segment: PathBuf,
    pub offset: u64,
    pub what: String,
    pub kind: DamageKind,
    /// The index of the last entry before the damage.
    pub after_index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DamageKind {
    /// The frame was reconstructed from its own length and CRC, so nothing is lost.
    Repaired,
    /// The end of the log looks like a write that a crash interrupted, and nothing shows that it was synced.
    Torn,
    /// Frames that had been synced are gone.
    Lost,
    /// The segment before this one is gone.
    MissingSegment,
}

/// What the readable frames of a log say, and what may have been lost between them.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub metadata: Option<walpb::Metadata>,
    /// The last hard state that could be read.
    pub hard_state: raftpb::HardState,
    /// The snapshot records in log order, committed or not. Those that the log abandoned are left out.
    pub snapshots: Vec<walpb::Snapshot>,
    /// Whether a restore began this log, or damage hides how it began. A restore writes a log from index 1
    /// that does not lead to its db.
    pub began_as_restore: bool,
    /// The entries that have not been overwritten.
    runs: Runs,
    /// Whether frames were lost since the last hard state.
    may_lack_hard_state: bool,
    /// If frames were lost since the last entry, the commit index at the time of that loss.
    commit_at_loss: Option<u64>,
    has_hard_state: bool,
}

impl DamagedLog {
    /// Reads the log in `dir`. A directory that is missing, or holds no segment, gives an empty log.
    pub fn read(disk: Arc<dyn Disk>, dir: &Path) -> Result<DamagedLog> {
        let names = if disk.stat(dir)?.is_some() { segments(&*disk, dir)? } else { Vec::new() };
        DamagedLog::of(Dir { disk, path: dir.to_owned() }, &names, true)
    }

    /// Reads the log again, for a caller who knows that its torn tail had been synced. The tear then
    /// counts as lost frames, and those after it are kept.
    pub fn read_past_tear(&self) -> Result<DamagedLog> {
        let names = Vec::from_iter(self.segments.iter().map(|segment| segment.name));
        DamagedLog::of(self.dir.clone(), &names, false)
    }

    /// The damage in one segment, which is read by itself and may have any name.
    pub fn damage_in_segment(disk: &dyn Disk, path: &Path) -> Result<Vec<Damage>> {
        let mut pieces = Pieces::open(disk, path)?;
        let mut state = State::default();
        let mut damages = Vec::new();
        while let Some(piece) = pieces.next()? {
            let place = Ordinal { segment: 0, ordinal: pieces.ordinal() };
            if let Some(damage) = state.take(piece, place, path) {
                damages.push(damage);
            }
        }
        Ok(damages)
    }

    pub fn path_of(&self, segment: SegmentName) -> PathBuf {
        self.dir.path_of(segment)
    }

    /// Visits the entries in `range` that are held, in order.
    pub fn for_each_entry<E: From<Error>>(
        &self,
        range: Range<u64>,
        mut visit: impl FnMut(raftpb::Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut open: Option<(usize, Pieces)> = None;
        for (index, Ordinal { segment, ordinal }) in self.state.runs.locate(range) {
            let path = self.dir.path_of(self.segments[segment].name);
            let pieces = match &mut open {
                Some((number, pieces)) if *number == segment => pieces,
                _ => &mut open.insert((segment, Pieces::open(&*self.dir.disk, &path)?)).1,
            };
            visit(pieces.entry(ordinal, index)?)?;
        }
        Ok(())
    }

    fn of(dir: Dir, names: &[SegmentName], may_be_torn: bool) -> Result<DamagedLog> {
        let mut damaged_log = DamagedLog {
            dir,
            segments: Vec::new(),
            damages: Vec::new(),
            state: State::default(),
            torn_tail: None,
        };
        let mut crc = None;
        for (number, &name) in names.iter().enumerate() {
            // A segment is synced before the next is begun, so only the last can be torn.
            let is_last = number + 1 == names.len();
            crc = damaged_log.read_segment(name, crc, may_be_torn && is_last)?;
        }
        damaged_log.state.drop_unfinished_snapshot();
        Ok(damaged_log)
    }

    /// Reads one segment. `crc` is the running CRC at the end of the segment before, if that ended with a
    /// good frame. Returns the same for this segment.
    fn read_segment(
        &mut self,
        name: SegmentName,
        crc: Option<u32>,
        may_be_torn: bool,
    ) -> Result<Option<u32>> {
        let path = self.dir.path_of(name);
        let number = self.segments.len();
        let mut pieces = Pieces::open(&*self.dir.disk, &path)?;
        let mut facts = SegmentFacts { name, file_bytes: pieces.file_bytes()?, used_bytes: 0, entries: None };
        let mut crc = crc;
        if crc.is_some() {
            let follows_gap = self.note_missing_segment(name);
            if follows_gap {
                crc = None;
            }
        }
        while let Some(mut piece) = pieces.next()? {
            match &mut piece {
                Piece::Frame { content: Content::Crc(seed), offset: 0, .. }
                    if crc.is_some_and(|crc| crc != *seed) =>
                {
                    let what = "the segment does not continue from where the one before it ends";
                    let damage = self.state.lose(&path, 0, what.into(), DamageKind::Lost);
                    self.damages.push(damage);
                }
                Piece::Frame { content: Content::Entry(entry), .. } => {
                    let index = entry.index();
                    let known = facts.entries.take().unwrap_or(index..=index);
                    facts.entries = Some(index.min(*known.start())..=index.max(*known.end()));
                }
                Piece::Damage { is_torn, .. } if !may_be_torn => *is_torn = false,
                Piece::Damage { is_torn: true, offset, what } => {
                    self.torn_tail = Some(TornTail::read(&*self.dir.disk, &path, *offset, crc.unwrap_or(0))?);
                    self.damages.push(Damage {
                        segment: path,
                        offset: *offset,
                        what: std::mem::take(what),
                        kind: DamageKind::Torn,
                        after_index: self.state.runs.last_index(),
                    });
                    break;
                }
                _ => {}
            }
            crc = if matches!(piece, Piece::Frame { .. }) { pieces.crc() } else { None };
            if crc.is_some() {
                facts.used_bytes = pieces.offset();
            }
            let place = Ordinal { segment: number, ordinal: pieces.ordinal() };
            if let Some(damage) = self.state.take(piece, place, &path) {
                self.damages.push(damage);
            }
        }
        self.segments.push(facts);
        Ok(crc)
    }

    /// Records damage if `name` does not directly follow the last segment that was read, and returns whether
    /// it did.
    fn note_missing_segment(&mut self, name: SegmentName) -> bool {
        let Some(previous) = self.segments.last().map(|previous| previous.name) else { return false };
        if name.sequence - previous.sequence == 1 {
            return false;
        }
        let what = format!("the segment that should come between {previous} and this one is missing");
        let damage = self.state.lose(&self.dir.path_of(name), 0, what, DamageKind::MissingSegment);
        self.damages.push(damage);
        true
    }
}

impl State {
    /// The index of the last entry or committed snapshot, or 0 for an empty log.
    pub fn last_index(&self) -> u64 {
        self.runs.last_index().max(self.newest_snapshot().map_or(0, walpb::Snapshot::index))
    }

    pub fn term(&self, index: u64) -> Option<u64> {
        let of_snapshot = || self.committed_snapshots().find(|snapshot| snapshot.index() == index);
        self.runs.term(index).or_else(|| of_snapshot().map(walpb::Snapshot::term))
    }

    /// The highest index that can be reached from `applied` without a gap in the entries.
    pub fn reach_from(&self, applied: u64) -> u64 {
        self.runs.spans().find(|span| span.contains(&(applied + 1))).map_or(applied, |span| span.end - 1)
    }

    /// The unbroken stretches of entries, ascending.
    pub fn spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.spans()
    }

    /// Each term with its entries, ascending.
    pub fn terms(&self) -> Vec<(u64, Range<u64>)> {
        self.runs.terms()
    }

    /// The snapshot records at or below the commit index. A higher one is from an installation that a crash
    /// cut short.
    pub fn committed_snapshots(&self) -> impl DoubleEndedIterator<Item = &walpb::Snapshot> {
        self.snapshots.iter().filter(|snapshot| snapshot.index() <= self.hard_state.commit())
    }

    pub fn newest_snapshot(&self) -> Option<&walpb::Snapshot> {
        self.committed_snapshots().max_by_key(|snapshot| snapshot.index())
    }

    /// Whether a later entry may have been lost.
    pub fn may_lack_last_entry(&self) -> bool {
        self.commit_at_loss.is_some()
    }

    /// Whether a later term or vote may have been lost.
    pub fn may_lack_hard_state(&self) -> bool {
        self.may_lack_hard_state
    }

    /// Drops the entries that follow a snapshot which was recorded but never committed. They shared a write
    /// with the hard state that would have committed it, so none of them was acknowledged.
    fn drop_unfinished_snapshot(&mut self) {
        if self.may_lack_hard_state {
            return;
        }
        let Some(last) = self.spans().last() else { return };
        let is_before_it = |snapshot: &walpb::Snapshot| snapshot.index() + 1 == last.start;
        if last.start > self.hard_state.commit() + 1 && self.snapshots.iter().any(is_before_it) {
            self.runs.truncate(last.start);
        }
    }

    /// Takes account of the next frame or piece of damage. Returns the damage to report, if there is any.
    fn take(&mut self, piece: Piece, place: Ordinal, path: &Path) -> Option<Damage> {
        let after_index = self.runs.last_index();
        match piece {
            Piece::Damage { offset, what, is_torn } => {
                Some(self.lose(path, offset, what, if is_torn { DamageKind::Torn } else { DamageKind::Lost }))
            }
            Piece::Frame { offset, content, repaired } => match self.learn(content, place) {
                Err(what) => Some(self.lose(path, offset, what, DamageKind::Lost)),
                Ok(()) => repaired.map(|what| Damage {
                    segment: path.to_owned(),
                    offset,
                    what,
                    kind: DamageKind::Repaired,
                    after_index,
                }),
            },
        }
    }

    /// Takes account of one record. The error says why the record is invalid.
    fn learn(&mut self, content: Content, place: Ordinal) -> Result<(), String> {
        let commit = self.hard_state.commit();
        match content {
            Content::Entry(entry) if (1..=INDEX_MAX).contains(&entry.index()) => {
                // What was lost may have replaced uncommitted entries, unless one leader wrote both sides.
                let has_new_leader = self.runs.term(self.runs.last_index()) != Some(entry.term());
                let commit_at_loss = self.commit_at_loss.take();
                if has_new_leader && let Some(commit) = commit_at_loss {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, entry.index()));
                self.runs.push(entry.index(), entry.term(), place);
            }
            Content::HardState(state) if state.commit().max(state.term()) <= INDEX_MAX => {
                // A restore's first hard state has both a vote and a commit in term 1. Founders have voted for
                // nobody yet, and a later member's first state commits nothing.
                if !self.has_hard_state && state.term() == 1 && state.vote() != 0 && state.commit() > 0 {
                    self.began_as_restore = true;
                }
                self.has_hard_state = true;
                self.hard_state = state;
                self.may_lack_hard_state = false;
            }
            Content::Snapshot(snapshot) if snapshot.index() <= INDEX_MAX => {
                // A leader's snapshot voids the uncommitted entries that it does not confirm.
                if snapshot.index() > commit && self.runs.term(snapshot.index()) != Some(snapshot.term()) {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, snapshot.index()));
                self.snapshots.push(snapshot);
            }
            Content::Metadata(metadata) => {
                let first = *self.metadata.get_or_insert(metadata);
                if first != metadata {
                    return Err("the segment names another member or cluster than the first".to_owned());
                }
            }
            Content::Crc(_) => {}
            _ => return Err("a record has an impossible index".to_owned()),
        }
        Ok(())
    }

    /// Notes that frames were lost at this point of the log, and returns the damage to report.
    fn lose(&mut self, segment: &Path, offset: u64, what: String, kind: DamageKind) -> Damage {
        self.may_lack_hard_state = true;
        if !self.has_hard_state && self.runs.last_index() > 0 {
            // The first hard state, which shows how the log began, may be among the lost frames.
            self.began_as_restore = true;
        }
        self.commit_at_loss.get_or_insert(self.hard_state.commit());
        Damage { segment: segment.to_owned(), offset, what, kind, after_index: self.runs.last_index() }
    }
}
