//! The byte layout of the checksum file: a header, a base record, and then a record for each commit.
//!
//! Each record's CRC is chained to the one before, so a record counts only after the very records that it was
//! appended to. Decoding stops at the first bad record, and takes memory in proportion to the file's size
//! whatever its lengths claim. `docs/formats.md` lists the fields.

use bytemuck::Pod;

use super::{NO_CHECKSUM, RebuildCause, crc32c};
use crate::page::{Meta, PageId, PageRun, append, read_at};

const MAGIC: [u8; 8] = *b"retcdsum";
const VERSION: u32 = 1;
const IS_CONFIRMED: u32 = 1;
const LENGTH_BYTES: usize = size_of::<u64>();
const CHECKSUM_BYTES: usize = size_of::<u32>();

/// How many of the last commits' metas a database's meta pages are compared with.
pub(super) const RECENT_METAS: usize = 6;

/// What the base record has beyond a commit.
pub(super) struct LogHeader {
    /// The identity of the database's file, or 0 if it has none.
    pub db_identity: u64,
    /// The metas of the last few commits before the base, oldest first.
    pub earlier_metas: Vec<Meta>,
}

/// A commit with the checksums of the pages that it wrote. The base has those of all the pages that it uses.
pub(super) struct CommitRecord {
    pub meta: Meta,
    pub is_confirmed: bool,
    /// The runs of pages as they are stored, which decoding has checked.
    runs: Vec<u8>,
}

/// All that could be read from a checksum file.
pub(super) struct DecodedLog {
    pub header: LogHeader,
    /// The base, and the commits after it.
    pub commits: Vec<CommitRecord>,
    /// Whether a torn or damaged record follows those.
    pub has_bad_record: bool,
}

/// Where the next record of a file goes.
#[derive(Clone, Copy, Default)]
pub(super) struct LogEnd {
    pub offset: u64,
    /// The CRC of the last record, to which the next is chained.
    crc: u32,
}

impl CommitRecord {
    pub fn new(
        meta: Meta,
        is_confirmed: bool,
        runs: &[PageRun],
        checksum_of: impl Fn(PageId) -> u32,
    ) -> CommitRecord {
        let mut bytes = Vec::new();
        for run in runs {
            append(&mut bytes, run.first);
            append(&mut bytes, run.count);
            for id in run.ids().map(PageId) {
                append(&mut bytes, checksum_of(id));
            }
        }
        CommitRecord { meta, is_confirmed, runs: bytes }
    }

    /// Each page for which the record has a checksum, with that checksum.
    pub fn checksums(&self) -> impl Iterator<Item = (PageId, u32)> {
        let mut rest = self.runs.as_slice();
        let runs = std::iter::from_fn(move || take_run(&mut rest));
        let pages = runs.flat_map(|(run, checksums)| {
            let checksums = checksums.chunks(CHECKSUM_BYTES).map(bytemuck::pod_read_unaligned::<u32>);
            run.ids().map(PageId).zip(checksums)
        });
        pages.filter(|&(_, checksum)| checksum != NO_CHECKSUM)
    }

    fn encode(&self, out: &mut Vec<u8>) {
        append(out, self.meta);
        append(out, if self.is_confirmed { IS_CONFIRMED } else { 0 });
        out.extend_from_slice(&self.runs);
    }

    fn decode(mut body: &[u8]) -> Option<CommitRecord> {
        let meta = take::<Meta>(&mut body).filter(Meta::is_valid)?;
        let flags: u32 = take(&mut body)?;
        let runs = body;
        while !body.is_empty() {
            let (run, _) = take_run(&mut body)?;
            if run.first < PageId::FIRST_DATA || run.ids().end > meta.high_water.0 {
                return None;
            }
        }
        Some(CommitRecord { meta, is_confirmed: flags & IS_CONFIRMED != 0, runs: runs.to_vec() })
    }
}

impl LogEnd {
    /// Appends the start of a new file to `out`, up to the end of its base record.
    pub fn encode_base(header: &LogHeader, base: &CommitRecord, out: &mut Vec<u8>) -> LogEnd {
        append(out, MAGIC);
        append(out, VERSION);
        let mut body = Vec::new();
        append(&mut body, header.db_identity);
        append(&mut body, header.earlier_metas.len() as u32);
        body.extend_from_slice(bytemuck::cast_slice(header.earlier_metas.as_slice()));
        base.encode(&mut body);
        let start = LogEnd { offset: (MAGIC.len() + size_of::<u32>()) as u64, crc: 0 };
        start.encode_record(&body, out)
    }

    /// Appends to `out` the record that goes here, and returns the end of the file with that record in it.
    pub fn encode_commit(self, commit: &CommitRecord, out: &mut Vec<u8>) -> LogEnd {
        let mut body = Vec::new();
        commit.encode(&mut body);
        self.encode_record(&body, out)
    }

    fn encode_record(self, body: &[u8], out: &mut Vec<u8>) -> LogEnd {
        let start = out.len();
        append(out, body.len() as u64);
        out.extend_from_slice(body);
        let crc = crc32c(&out[start..]) ^ self.crc;
        append(out, crc);
        LogEnd { offset: self.offset + (out.len() - start) as u64, crc }
    }
}

impl DecodedLog {
    /// Fails unless the file is sound up to the end of its base record.
    pub fn decode(mut bytes: &[u8]) -> Result<DecodedLog, RebuildCause> {
        if take::<[u8; 8]>(&mut bytes) != Some(MAGIC) {
            return Err(RebuildCause::Damaged);
        }
        if take::<u32>(&mut bytes).ok_or(RebuildCause::Damaged)? != VERSION {
            return Err(RebuildCause::UnknownVersion);
        }
        let mut crc = 0;
        let (header, base) =
            take_record(&mut bytes, &mut crc).and_then(decode_base).ok_or(RebuildCause::Damaged)?;
        let mut previous = base.meta;
        let mut commits = vec![base];
        while !bytes.is_empty() {
            let commit = take_record(&mut bytes, &mut crc).and_then(CommitRecord::decode);
            let Some(commit) = commit.filter(|commit| follows(&previous, &commit.meta)) else {
                return Ok(DecodedLog { header, commits, has_bad_record: true });
            };
            previous = commit.meta;
            commits.push(commit);
        }
        Ok(DecodedLog { header, commits, has_bad_record: false })
    }

    /// The last few metas that the file names up to the end of `commits`, which are its first ones. The
    /// oldest comes first.
    pub fn recent_metas(&self, commits: &[CommitRecord]) -> Vec<Meta> {
        let mut metas = self.header.earlier_metas.clone();
        metas.extend(commits.iter().map(|commit| commit.meta));
        metas.split_off(metas.len().saturating_sub(RECENT_METAS))
    }
}

fn decode_base(mut body: &[u8]) -> Option<(LogHeader, CommitRecord)> {
    let db_identity: u64 = take(&mut body)?;
    let count: u32 = take(&mut body)?;
    let mut earlier_metas = Vec::new();
    for _ in 0..count {
        earlier_metas.push(take::<Meta>(&mut body)?);
    }
    let base = CommitRecord::decode(body)?;
    if !earlier_metas.iter().all(|earlier| follows(earlier, &base.meta)) {
        return None;
    }
    Some((LogHeader { db_identity, earlier_metas }, base))
}

/// Whether `later` can be a later commit of the same database.
fn follows(earlier: &Meta, later: &Meta) -> bool {
    earlier.txid < later.txid && earlier.page_size == later.page_size
}

/// Takes a record that is chained to `crc`, and returns its body. `crc` becomes that of this record.
fn take_record<'a>(bytes: &mut &'a [u8], crc: &mut u32) -> Option<&'a [u8]> {
    let len = usize::try_from(read_at::<u64>(bytes, 0)?).ok()?;
    let covered = take_bytes(bytes, len.checked_add(LENGTH_BYTES)?)?;
    *crc ^= crc32c(covered);
    (take::<u32>(bytes)? == *crc).then_some(&covered[LENGTH_BYTES..])
}

/// Takes a run of pages, and the bytes of their checksums.
fn take_run<'a>(bytes: &mut &'a [u8]) -> Option<(PageRun, &'a [u8])> {
    let first: PageId = take(bytes)?;
    let end = first.0.checked_add(take::<u64>(bytes)?)?;
    let run = PageRun { first, count: end - first.0 };
    let len = usize::try_from(run.count).ok()?.checked_mul(CHECKSUM_BYTES)?;
    Some((run, take_bytes(bytes, len)?))
}

fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    take_bytes(bytes, size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

fn take_bytes<'a>(bytes: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    let (taken, rest) = bytes.split_at_checked(len)?;
    *bytes = rest;
    Some(taken)
}
