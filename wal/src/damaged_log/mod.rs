//! Reading all that can be trusted in a log, however damaged it is.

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

#[derive(Clone, Debug)]
pub struct SegmentFacts {
    pub name: SegmentName,
    pub file_bytes: u64,
    /// To the end of its last good frame.
    pub used_bytes: u64,
    /// The lowest and highest index written to it.
    pub entries: Option<RangeInclusive<u64>>,
}

#[derive(Clone, Debug)]
pub struct Damage {
    pub segment: PathBuf,
    pub offset: u64,
    pub what: String,
    pub kind: DamageKind,
    /// The last entry before it.
    pub after_index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DamageKind {
    /// The frame's own redundancy gave back what it held.
    Repaired,
    /// The end of the log looks like a write that a crash interrupted, and nothing shows that it was synced.
    Torn,
    /// Frames that had been synced are gone.
    Lost,
    /// The segment before this one is gone.
    MissingSegment,
}

/// What the readable frames say.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub metadata: Option<walpb::Metadata>,
    /// The last one.
    pub hard_state: raftpb::HardState,
    /// In log order, committed or not, but without those that the log went on without.
    pub snapshots: Vec<walpb::Snapshot>,
    /// A restore writes a log from index 1 that does not lead to its db. Also set if there is no telling.
    pub began_as_restore: bool,
    runs: Runs,
    /// Frames were lost since the last hard state.
    may_lack_hard_state: bool,
    /// Frames were lost since the last entry, when the commit index was this.
    commit_at_loss: Option<u64>,
    has_hard_state: bool,
}

impl DamagedLog {
    /// A directory that is missing, or holds no segment, gives an empty log.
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

    /// One segment by itself, under any name.
    pub fn damage_in_segment(disk: &dyn Disk, path: &Path) -> Result<Vec<Damage>> {
        let (mut pieces, mut state, mut damages) = (Pieces::open(disk, path)?, State::default(), Vec::new());
        while let Some(piece) = pieces.next()? {
            damages.extend(state.take(piece, (0, pieces.ordinal()), path));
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
        for (index, (segment, ordinal)) in self.state.runs.locate(range) {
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

    /// `crc` is what the segment before ended on, if it ended well. Returns the same of this one.
    fn read_segment(
        &mut self,
        name: SegmentName,
        crc: Option<u32>,
        may_be_torn: bool,
    ) -> Result<Option<u32>> {
        let (path, number) = (self.dir.path_of(name), self.segments.len());
        let mut pieces = Pieces::open(&*self.dir.disk, &path)?;
        let mut facts = SegmentFacts { name, file_bytes: pieces.file_bytes()?, used_bytes: 0, entries: None };
        let mut crc = crc.filter(|_| !self.note_missing_segment(name));
        while let Some(mut piece) = pieces.next()? {
            match &mut piece {
                Piece::Frame { content: Content::Crc(seed), offset: 0, .. }
                    if crc.is_some_and(|crc| crc != *seed) =>
                {
                    let what = "the segment does not continue from where the one before it ends";
                    self.damages.push(self.state.lose(&path, 0, what.into(), DamageKind::Lost));
                }
                Piece::Frame { content: Content::Entry(entry), .. } => {
                    let (index, known) = (entry.index(), facts.entries.take());
                    let known = known.unwrap_or(index..=index);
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
            crc = matches!(piece, Piece::Frame { .. }).then(|| pieces.crc()).flatten();
            if crc.is_some() {
                facts.used_bytes = pieces.offset();
            }
            self.damages.extend(self.state.take(piece, (number, pieces.ordinal()), &path));
        }
        self.segments.push(facts);
        Ok(crc)
    }

    fn note_missing_segment(&mut self, name: SegmentName) -> bool {
        let previous = self.segments.last().map(|previous| previous.name);
        let Some(previous) = previous.filter(|previous| name.sequence - previous.sequence != 1) else {
            return false;
        };
        let what = format!("the segment that should come between {previous} and this one is missing");
        self.damages.push(self.state.lose(&self.dir.path_of(name), 0, what, DamageKind::MissingSegment));
        true
    }
}

impl State {
    /// Of the last entry or committed snapshot; 0 for an empty log.
    pub fn last_index(&self) -> u64 {
        self.runs.last_index().max(self.newest_snapshot().map_or(0, walpb::Snapshot::index))
    }

    pub fn term(&self, index: u64) -> Option<u64> {
        let of_snapshot = || self.committed_snapshots().find(|snapshot| snapshot.index() == index);
        self.runs.term(index).or_else(|| of_snapshot().map(walpb::Snapshot::term))
    }

    /// The highest index that can be got to from `applied`, entry by entry.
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

    /// A higher one is from an installation that a crash cut short.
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

    /// Its entries shared a write with the hard state that would have made it count, so none of them
    /// was acknowledged.
    fn drop_unfinished_snapshot(&mut self) {
        let Some(last) = self.spans().last().filter(|_| !self.may_lack_hard_state) else { return };
        let is_before_it = |snapshot: &walpb::Snapshot| snapshot.index() + 1 == last.start;
        if last.start > self.hard_state.commit() + 1 && self.snapshots.iter().any(is_before_it) {
            self.runs.truncate(last.start);
        }
    }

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

    fn learn(&mut self, content: Content, place: Ordinal) -> Result<(), String> {
        let commit = self.hard_state.commit();
        match content {
            Content::Entry(entry) if (1..=INDEX_MAX).contains(&entry.index()) => {
                // What was lost may have replaced uncommitted entries, unless one leader wrote both sides.
                let has_new_leader = self.runs.term(self.runs.last_index()) != Some(entry.term());
                if let Some(commit) = self.commit_at_loss.take().filter(|_| has_new_leader) {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, entry.index()));
                self.runs.push(entry.index(), entry.term(), place);
            }
            Content::HardState(state) if state.commit().max(state.term()) <= INDEX_MAX => {
                let is_first = !std::mem::replace(&mut self.has_hard_state, true);
                // Founders have voted for nobody yet, and a later member's first state commits nothing.
                self.began_as_restore |=
                    is_first && state.term() == 1 && state.vote() != 0 && state.commit() > 0;
                (self.hard_state, self.may_lack_hard_state) = (state, false);
            }
            Content::Snapshot(snapshot) if snapshot.index() <= INDEX_MAX => {
                // A leader's snapshot voids the uncommitted entries that it does not confirm.
                if snapshot.index() > commit && self.runs.term(snapshot.index()) != Some(snapshot.term()) {
                    self.runs.truncate(commit + 1);
                }
                self.snapshots.pop_if(|record| was_abandoned(record, commit, snapshot.index()));
                self.snapshots.push(snapshot);
            }
            Content::Metadata(metadata) if *self.metadata.get_or_insert(metadata) != metadata => {
                return Err("the segment names another member or cluster than the first".to_owned());
            }
            Content::Metadata(_) | Content::Crc(_) => {}
            _ => return Err("a record has an impossible index".to_owned()),
        }
        Ok(())
    }

    fn lose(&mut self, segment: &Path, offset: u64, what: String, kind: DamageKind) -> Damage {
        self.may_lack_hard_state = true;
        self.began_as_restore |= !self.has_hard_state && self.runs.last_index() > 0;
        self.commit_at_loss.get_or_insert(self.hard_state.commit());
        Damage { segment: segment.to_owned(), offset, what, kind, after_index: self.runs.last_index() }
    }
}
