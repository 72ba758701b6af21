//! Reads all that can be trusted in a log, however damaged it is, for the tools that explain and repair a
//! data dir. Nothing here writes.
//!
//! `items` turns a segment into frames and damage, `state` works out what those say, and `runs` remembers
//! where each entry is.

mod items;
mod runs;
mod state;

use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::Disk;
use retcd_formats::raftpb;

use self::items::{Piece, Pieces};
use self::runs::Ordinal;
pub use self::state::State;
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
