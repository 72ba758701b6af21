//! The bytes of one simulated file. It keeps what readers see apart from what is durable, with the changes
//! between the two, of which a crash keeps only some sectors.

use fastrand::Rng;

/// The unit that a device writes whole or not at all.
const SECTOR_BYTES: u64 = 512;

#[derive(Clone, Debug, Default)]
pub(super) struct FileContent {
    pub visible: FileImage,
    durable: FileImage,
    unsynced: Vec<FileChange>,
}

/// A file's bytes, with its tail of zeros left implicit so that preallocation is free.
#[derive(Clone, Debug, Default)]
pub(super) struct FileImage {
    head: Vec<u8>,
    pub size: u64,
}

#[derive(Clone, Debug)]
pub(super) enum FileChange {
    Write { offset: u64, bytes: Vec<u8> },
    Resize(u64),
}

impl FileContent {
    pub fn change(&mut self, change: FileChange) {
        self.visible.apply(&change);
        self.unsynced.push(change);
    }

    pub fn sync(&mut self) {
        for change in self.unsynced.drain(..) {
            self.durable.apply(&change);
        }
    }

    /// Like Linux after a failed fsync: the writes stay visible but will never reach the device.
    pub fn forget_unsynced(&mut self) {
        self.unsynced.clear();
    }

    /// Replaces bytes in every version of the file, so that neither a sync nor a crash brings the old ones
    /// back.
    pub fn rot(&mut self, offset: u64, bytes: &[u8]) {
        self.visible.overwrite(offset, bytes);
        self.durable.overwrite(offset, bytes);
        for change in &mut self.unsynced {
            let FileChange::Write { offset: written_at, bytes: written } = change else { continue };
            let start = offset.max(*written_at);
            let end = offset.saturating_add(bytes.len() as u64).min(*written_at + written.len() as u64);
            if start < end {
                let rotten = &bytes[(start - offset) as usize..(end - offset) as usize];
                written[(start - *written_at) as usize..][..rotten.len()].copy_from_slice(rotten);
            }
        }
    }

    /// Simulates a power cut. Each unsynced sector and resize survives with a probability that is drawn once
    /// for the file. Without `rng`, none survives.
    pub fn crash(&mut self, rng: Option<&mut Rng>) {
        if let Some(rng) = rng {
            let kept_percent = [0, 50, 90, 100][rng.usize(..4)];
            for piece in self.unsynced.iter().flat_map(FileChange::sectors) {
                if rng.u8(..100) < kept_percent {
                    self.durable.apply(&piece);
                }
            }
        }
        self.unsynced.clear();
        self.visible = self.durable.clone();
    }
}

impl FileChange {
    /// The file size that this change needs.
    pub fn end(&self) -> u64 {
        match self {
            FileChange::Write { offset, bytes } => offset + bytes.len() as u64,
            FileChange::Resize(size) => *size,
        }
    }

    /// Splits a write at sector boundaries, into the parts that a crash keeps or loses whole.
    fn sectors(&self) -> Vec<FileChange> {
        let FileChange::Write { offset, bytes } = self else { return vec![self.clone()] };
        let mut offset = *offset;
        let mut rest = bytes.as_slice();
        let mut pieces = Vec::new();
        while !rest.is_empty() {
            let room = (SECTOR_BYTES - offset % SECTOR_BYTES) as usize;
            let (piece, after) = rest.split_at(room.min(rest.len()));
            pieces.push(FileChange::Write { offset, bytes: piece.to_vec() });
            offset += piece.len() as u64;
            rest = after;
        }
        pieces
    }
}

impl FileImage {
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> usize {
        let count = self.size.saturating_sub(offset).min(buf.len() as u64) as usize;
        let stored = self.head.get(offset as usize..).unwrap_or_default();
        let stored = &stored[..stored.len().min(count)];
        buf[..stored.len()].copy_from_slice(stored);
        buf[stored.len()..count].fill(0);
        count
    }

    /// The bytes up to the last one that is not zero.
    pub fn trimmed(&self) -> &[u8] {
        &self.head[..self.head.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    /// Writes as much of `bytes` as lies within the file.
    fn overwrite(&mut self, offset: u64, bytes: &[u8]) {
        let count = self.size.saturating_sub(offset).min(bytes.len() as u64) as usize;
        if count > 0 {
            self.apply(&FileChange::Write { offset, bytes: bytes[..count].to_vec() });
        }
    }

    fn apply(&mut self, change: &FileChange) {
        match change {
            FileChange::Write { offset, bytes } => {
                let start = *offset as usize;
                let end = start + bytes.len();
                if self.head.len() < end {
                    self.head.extend_from_slice(&vec![0; end - self.head.len()]);
                }
                self.head[start..end].copy_from_slice(bytes);
                self.size = self.size.max(end as u64);
            }
            FileChange::Resize(size) => {
                self.head.truncate(*size as usize);
                self.size = *size;
            }
        }
    }
}
