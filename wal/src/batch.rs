use retcd_formats::{raftpb, walpb};

use crate::frame::Encoder;
use crate::segment::Position;
use crate::{Error, Log, Result};

/// A larger buffer is given back once it is written.
const KEPT_BUFFER_BYTES: usize = 1 << 22;

/// What was appended and not yet flushed.
#[derive(Debug)]
pub(crate) struct Batch {
    pub frames: Encoder,
    /// For the log to learn once the frames can be read back.
    news: Vec<News>,
    last_index: u64,
}

#[derive(Debug)]
enum News {
    Entry { index: u64, term: u64, position: Position },
    Snapshot { index: u64, term: u64 },
}

impl Batch {
    pub fn after(log: &Log) -> Batch {
        Batch { frames: Encoder::continuing(log.end.crc), news: Vec::new(), last_index: log.last_index() }
    }

    /// Adds nothing if the entries would leave a gap, which no recovery could get past.
    pub fn add(
        &mut self,
        log: &Log,
        entries: &[raftpb::Entry],
        hard_state: Option<&raftpb::HardState>,
    ) -> Result<()> {
        self.last_index = entries.iter().try_fold(self.last_index, |last, entry| {
            let (index, allowed) = (entry.index(), log.first_index()..last + 2);
            if allowed.contains(&index) { Ok(index) } else { Err(Error::OutOfSequence { index, allowed }) }
        })?;
        for entry in entries {
            let offset = log.end.offset + self.frames.bytes.len() as u64;
            let position = Position { offset, crc: self.frames.crc, ..log.end };
            self.news.push(News::Entry { index: entry.index(), term: entry.term(), position });
            self.frames.entry(entry);
        }
        if let Some(state) = hard_state {
            self.frames.hard_state(state);
        }
        Ok(())
    }

    pub fn add_snapshot(&mut self, snapshot: &walpb::Snapshot) {
        self.frames.snapshot(snapshot);
        self.news.push(News::Snapshot { index: snapshot.index(), term: snapshot.term() });
        self.last_index = self.last_index.max(snapshot.index());
    }

    /// Empties itself into the log, at whose end its frames have been written.
    pub fn hand_over(&mut self, log: &mut Log) {
        for news in self.news.drain(..) {
            match news {
                News::Entry { index, term, position } => log.push(index, term, position),
                News::Snapshot { index, term } => log.note_snapshot(index, term),
            }
        }
        log.end.offset += self.frames.bytes.len() as u64;
        log.end.crc = self.frames.crc;
        self.last_index = log.last_index();
        self.frames.bytes.clear();
        self.frames.bytes.shrink_to(KEPT_BUFFER_BYTES);
    }
}
