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
use retcd_formats::{LogIndex, raftpb};

use self::items::{SegmentItem, SegmentItems};
use self::runs::EntryPlace;
pub use self::state::RecoveredState;
use crate::segment::{LogDir, SegmentName, segments};
use crate::{Error, RecordContent, Result, TornTail};

/// Where a [`Scan`](crate::Scan) refuses a log, this steps over the damage and notes it. Entries stay
/// on disk until they are asked for.
#[derive(Debug)]
pub struct DamagedLog {
    dir: LogDir,
    pub segments: Vec<SegmentSummary>,
    pub damages: Vec<Damage>,
    pub state: RecoveredState,
    /// Set if the log was taken to end at a tear, as a start would take it.
    pub torn_tail: Option<TornTail>,
}

/// What was found in one segment.
#[derive(Clone, Debug)]
pub struct SegmentSummary {
    pub name: SegmentName,
    pub file_bytes: u64,
    /// The bytes up to the end of the segment's last good frame.
    pub used_bytes: u64,
    /// The lowest and highest index written to it.
    pub entries: Option<RangeInclusive<LogIndex>>,
}

/// One piece of damage in a segment.
#[derive(Clone, Debug)]
pub struct Damage {
    pub segment: PathBuf,
    pub offset: u64,
    pub what: String,
    pub kind: DamageKind,
    /// The index of the last entry before the damage.
    pub after_index: LogIndex,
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
        let may_be_torn = true;
        DamagedLog::of(LogDir { disk, path: dir.to_owned() }, &names, may_be_torn)
    }

    /// Reads the log again, for a caller who knows that its torn tail had been synced. The tear then
    /// counts as lost frames, and those after it are kept.
    pub fn read_past_tear(&self) -> Result<DamagedLog> {
        let names = Vec::from_iter(self.segments.iter().map(|segment| segment.name));
        let may_be_torn = false;
        DamagedLog::of(self.dir.clone(), &names, may_be_torn)
    }

    /// The damage in one segment, which is read by itself and may have any name.
    pub fn damage_in_segment(disk: &dyn Disk, path: &Path) -> Result<Vec<Damage>> {
        let mut items = SegmentItems::open(disk, path)?;
        let mut state = RecoveredState::default();
        let mut damages = Vec::new();
        while let Some(item) = items.next()? {
            let place = EntryPlace { segment: 0, ordinal: items.ordinal() };
            if let Some(damage) = state.apply(item, place, path) {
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
        range: Range<LogIndex>,
        mut visit: impl FnMut(raftpb::Entry) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut open: Option<(usize, SegmentItems)> = None;
        for (index, EntryPlace { segment, ordinal }) in self.state.runs.locate(range) {
            let path = self.dir.path_of(self.segments[segment].name);
            let items = match &mut open {
                Some((number, items)) if *number == segment => items,
                _ => &mut open.insert((segment, SegmentItems::open(&*self.dir.disk, &path)?)).1,
            };
            visit(items.entry(ordinal, index)?)?;
        }
        Ok(())
    }

    fn of(dir: LogDir, names: &[SegmentName], may_be_torn: bool) -> Result<DamagedLog> {
        let mut damaged_log = DamagedLog {
            dir,
            segments: Vec::new(),
            damages: Vec::new(),
            state: RecoveredState::default(),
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
        mut crc: Option<u32>,
        may_be_torn: bool,
    ) -> Result<Option<u32>> {
        let path = self.dir.path_of(name);
        let number = self.segments.len();
        let mut items = SegmentItems::open(&*self.dir.disk, &path)?;
        let mut summary =
            SegmentSummary { name, file_bytes: items.file_bytes()?, used_bytes: 0, entries: None };
        // A gap after a damaged end is not reported separately. That damage already counts as lost frames,
        // and a gap would add nothing to what the state says may be missing.
        if crc.is_some() {
            let follows_gap = self.note_missing_segment(name);
            if follows_gap {
                crc = None;
            }
        }
        while let Some(mut item) = items.next()? {
            match &mut item {
                SegmentItem::Frame { content: RecordContent::Crc(seed), offset: 0, .. }
                    if crc.is_some_and(|crc| crc != *seed) =>
                {
                    let what = "the segment does not continue from where the one before it ends";
                    let damage = self.state.note_loss(&path, 0, what.into(), DamageKind::Lost);
                    self.damages.push(damage);
                }
                SegmentItem::Frame { content: RecordContent::Entry(entry), .. } => {
                    let index = entry.log_index();
                    let known = summary.entries.take().unwrap_or(index..=index);
                    summary.entries = Some(index.min(*known.start())..=index.max(*known.end()));
                }
                SegmentItem::Damage { is_torn, .. } if !may_be_torn => *is_torn = false,
                SegmentItem::Damage { is_torn: true, offset, what } => {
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
            crc = if matches!(item, SegmentItem::Frame { .. }) { items.crc() } else { None };
            if crc.is_some() {
                summary.used_bytes = items.offset();
            }
            let place = EntryPlace { segment: number, ordinal: items.ordinal() };
            if let Some(damage) = self.state.apply(item, place, &path) {
                self.damages.push(damage);
            }
        }
        self.segments.push(summary);
        Ok(crc)
    }

    /// Records damage if `name` does not directly follow the last segment that was read, and returns true
    /// if there is such a gap.
    fn note_missing_segment(&mut self, name: SegmentName) -> bool {
        let Some(previous) = self.segments.last().map(|previous| previous.name) else { return false };
        if name.sequence - previous.sequence == 1 {
            return false;
        }
        let what = format!("the segment that should come between {previous} and this one is missing");
        let damage = self.state.note_loss(&self.dir.path_of(name), 0, what, DamageKind::MissingSegment);
        self.damages.push(damage);
        true
    }
}
