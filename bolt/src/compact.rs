//! Compaction: copying a commit's buckets into another database in key order, which leaves the source's free
//! pages behind. Each page of the source is checked as it is read.

use crate::tree::{Visit, Walk};
use crate::{Bucket, BucketMut, Db, ReadTx, Result, WriteTx};

/// How much is copied between commits, which bounds the memory taken.
const BATCH_BYTES: usize = 1 << 24;

/// The names that lead from the root to a bucket.
type BucketPath = Vec<Vec<u8>>;

impl ReadTx {
    /// Copies every bucket, value and sequence into `destination`, another database and normally a
    /// new one, filling its pages to `fill_percent` (see [`BucketMut::set_fill_percent`]).
    ///
    /// The copy is committed in parts, so after a failure `destination` is fit only to be removed.
    pub fn compact_into(&self, destination: &Db, fill_percent: f64) -> Result<()> {
        self.compact_some_into(destination, fill_percent, |_| true)
    }

    /// Like [`compact_into`](ReadTx::compact_into), but of each top-level bucket that is not `wanted`, only
    /// the name and the sequence are copied.
    pub fn compact_some_into(
        &self,
        destination: &Db,
        fill_percent: f64,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        let mut copier = Copier { destination, tx: None, fill_percent };
        let mut walk = Walk::new(self.visible());
        let mut waiting = vec![(BucketPath::new(), self.root())];
        while let Some((path, bucket)) = waiting.pop() {
            copier.open(&path)?.set_sequence(bucket.sequence());
            if path.first().is_some_and(|name| !wanted(name)) {
                continue;
            }
            let mut nested = Vec::new();
            walk.bucket(bucket.root, |at| copier.copy(&path, &bucket, at, &mut nested))?;
            waiting.extend(nested.into_iter().rev());
        }
        self.require_no_read_error()?;
        copier.commit()
    }

    /// Fails if a read error has left zeros in this transaction's map. That can happen to a page after it has
    /// been verified, so call this after copying values that are to get fresh checksums.
    pub fn require_no_read_error(&self) -> Result<()> {
        self.pages.snapshot.require_no_read_error()
    }
}

struct Copier<'a> {
    destination: &'a Db,
    /// The open transaction on `destination`, or `None` just after a commit.
    tx: Option<WriteTx>,
    fill_percent: f64,
}

impl Copier<'_> {
    /// Copies a leaf's values. Its buckets are created empty and left in `nested` for later.
    fn copy<'tx>(
        &mut self,
        path: &BucketPath,
        source: &Bucket<'tx>,
        Visit { node, link, .. }: &Visit,
        nested: &mut Vec<(BucketPath, Bucket<'tx>)>,
    ) -> Result<()> {
        if !node.is_leaf() {
            return Ok(());
        }
        let mut target = self.open(path)?;
        for index in 0..node.len() {
            let entry = node.entry(index)?;
            if entry.is_bucket {
                target.create_bucket_if_missing(entry.key)?;
                let path = path.iter().cloned().chain([entry.key.to_vec()]).collect();
                nested.push((path, source.nested(node, *link, index)?));
            } else {
                target.put(entry.key, entry.value)?;
            }
        }
        if self.tx.as_ref().is_some_and(|tx| tx.draft_bytes() >= BATCH_BYTES) {
            self.commit()?;
        }
        Ok(())
    }

    /// Commits the open transaction, if there is one.
    fn commit(&mut self) -> Result<()> {
        match self.tx.take() {
            Some(tx) => tx.commit(),
            None => Ok(()),
        }
    }

    /// Opens the destination's bucket at `path`, beginning a transaction and creating buckets as needed.
    fn open(&mut self, path: &BucketPath) -> Result<BucketMut<'_>> {
        let tx = match self.tx.take() {
            Some(tx) => tx,
            None => self.destination.write()?,
        };
        let mut bucket = self.tx.insert(tx).root_mut();
        for name in path {
            bucket = bucket.into_bucket_if_missing(name)?;
            bucket.set_fill_percent(self.fill_percent);
        }
        Ok(bucket)
    }
}
