//! The half of recovery that writes: it drops a torn tail, makes the rest durable and opens the log for
//! appending. A crash at any point in it leaves a log that recovers to the same state.

use std::ops::Range;

use retcd_disk::{Access, File};

use crate::writer::SegmentHead;
use crate::{Error, Log, Result, Scan, Wal, WalOptions};

const COPY_CHUNK_BYTES: u64 = 1 << 20;

impl Scan {
    /// Gets ready to append to `log`, which came from this scan. A torn tail is dropped, after the
    /// segment has been copied to `<name>.broken`.
    ///
    /// All that the scan saw is durable when this returns: a killed writer's last frames may not
    /// have been, and the caller is about to act on them.
    pub fn resume(self, log: Log, options: WalOptions) -> Result<Wal> {
        assert_eq!(log.end, self.end, "the log is from another scan");
        if self.segments.iter().any(|segment| segment.lock.is_none()) {
            return Err(Error::NotLocked { dir: self.dir.path });
        }
        let file = self.dir.open(self.end.segment, Access::Write)?;
        let end = self.end.offset;
        if self.torn_tail().is_some() {
            self.keep_broken_copy(&*file)?;
            // New frames must land on zeros, or the next tear would look like damage.
            file.set_size(end)?;
            file.sync_data()?;
        }
        file.allocate(options.segment_bytes)?;
        // After a failed sync, Linux goes on showing the lost writes, and later syncs skip them. One batch
        // can fill the segment, so all of the segment is written again before it is trusted.
        copy(&*file, &*file, 0..end)?;
        file.sync_data()?;
        self.dir.sync()?;

        let head = SegmentHead {
            hard_state: self.hard_state(),
            metadata: self.encoded_metadata.unwrap_or_default(),
        };
        let mut wal = Wal::new(self.dir, self.segments, head, log, options)?;
        if !self.last_segment_has_metadata {
            wal.complete_head();
        }
        Ok(wal)
    }

    fn keep_broken_copy(&self, segment: &dyn File) -> Result<()> {
        let path = self.dir.path.join(format!("{}.broken", self.end.segment));
        let broken = self.dir.disk.open(&path, Access::Create)?;
        broken.set_size(0)?;
        broken.set_size(segment.size()?)?;
        copy(segment, &*broken, 0..segment.size()?)?;
        broken.sync_data()?;
        self.dir.sync()
    }
}

/// Copies `range` to the same offsets in `to`. Chunks of zeros are skipped, so that preallocated space stays
/// unwritten; `to` must already have zeros there.
fn copy(from: &dyn File, to: &dyn File, range: Range<u64>) -> Result<()> {
    let zeros = vec![0; COPY_CHUNK_BYTES.min(range.end - range.start) as usize];
    let mut buffer = zeros.clone();
    for offset in range.clone().step_by(COPY_CHUNK_BYTES as usize) {
        let chunk = &mut buffer[..COPY_CHUNK_BYTES.min(range.end - offset) as usize];
        from.read_exact_at(chunk, offset)?;
        if !zeros.starts_with(chunk) {
            to.write_all_at(chunk, offset)?;
        }
    }
    Ok(())
}
