//! A store, its committer and its watches on a simulated disk, driven by hand.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use prost::Message;
use retcd_disk::SimDisk;
use retcd_formats::etcdserverpb::{PutRequest, WatchResponse};
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{EtcdVersion, Refusal};
use retcd_mvcc::*;

pub struct Rig {
    pub disk: SimDisk,
    pub store: Store,
    pub committer: Committer,
    pub watches: Watches,
    pub now: Duration,
}

impl Rig {
    pub fn new() -> Rig {
        let disk = SimDisk::new();
        Rig::on(Committer::create(Arc::new(disk.clone()), "/db".as_ref()).unwrap(), disk)
    }

    pub fn on(committer: Committer, disk: SimDisk) -> Rig {
        let options = StoreOptions { lease_ttl_secs_min: 2, load_threads: 3 };
        let store = Store::load(committer.committed_db().clone(), options).unwrap();
        Rig {
            disk,
            watches: Watches::new(Arc::new(store.view().clone())),
            store,
            committer,
            now: Duration::ZERO,
        }
    }

    /// Cuts the power, and starts again from what the disk has kept.
    pub fn crash(self, seed: u64) -> Rig {
        self.disk.crash(seed);
        Rig::on(Committer::open(Arc::new(self.disk.clone()), "/db".as_ref()).unwrap(), self.disk)
    }

    pub fn put(&mut self, key: &str, value: &str) {
        let put =
            PutRequest { key: key.to_owned().into(), value: value.to_owned().into(), ..Default::default() };
        self.store.put(&put, None).unwrap();
    }

    /// Ends the batch as apply does: stages it, sends its events, and takes one step of compaction.
    pub fn seal(&mut self) -> Arc<View> {
        self.committer.stage(self.store.seal(Applied::default()));
        let view = Arc::new(self.store.view().clone());
        self.watches.advance(view.clone(), || ());
        self.store.advance_compaction(self.now, EtcdVersion::NEWEST);
        view
    }

    pub fn commit(&mut self, compaction_rows_max: usize) {
        self.committer.commit(compaction_rows_max).unwrap();
        self.store.rebase(self.committer.committed_db().clone());
    }

    /// Finishes every compaction that no reader holds back.
    pub fn settle(&mut self) {
        self.seal();
        while self.store.advance_compaction(self.now, EtcdVersion::NEWEST) {}
        self.seal();
        while self.committer.has_staged() || self.committer.is_compacting() {
            self.commit(100);
        }
    }

    /// Commits all changes, and gives the store and the watches a view that reads their rows from the db. On
    /// a simulated disk a view keeps the pages that it has read, and this one has read none of those rows
    /// yet.
    pub fn flush(&mut self) {
        self.seal();
        self.commit(0);
        self.seal();
    }

    /// Overwrites `old` with `new`, which is as long, wherever the db's file has it.
    pub fn rot(&self, old: &str, new: &str) {
        let (_, bytes) = self.disk.contents().remove(Path::new("/db")).unwrap();
        let mut is_found = false;
        for (offset, window) in bytes.windows(old.len()).enumerate() {
            if window == old.as_bytes() {
                self.disk.rot("/db".as_ref(), offset as u64, new.as_bytes());
                is_found = true;
            }
        }
        assert!(is_found, "the db has no {old}");
    }

    pub fn stored_rows(&self) -> usize {
        self.committer.read().unwrap().rows(EtcdBucket::Key, |_, _| Ok(())).unwrap().len()
    }
}

pub fn refusal(error: Error) -> Refusal {
    match error {
        Error::Refused(refusal) => refusal,
        Error::Fault(fault) => panic!("{fault}"),
    }
}

/// Every response that a stream can give now, history included.
pub fn drain(stream: &mut WatchStream) -> Vec<WatchResponse> {
    std::iter::from_fn(|| poll_once(stream)).flatten().collect()
}

/// What one turn of a stream gives, or `None` if the stream now waits for new events.
pub fn poll_once(stream: &mut WatchStream) -> Option<Vec<WatchResponse>> {
    try_poll_once(stream).unwrap()
}

pub fn try_poll_once(stream: &mut WatchStream) -> Result<Option<Vec<WatchResponse>>, StoreFault> {
    let woken = Arc::new(Woken::default());
    let waker = Waker::from(Arc::clone(&woken));
    let Poll::Ready(replies) = stream.poll_replies(&mut Context::from_waker(&waker), 1 << 16, true) else {
        let has_more_work = woken.0.load(Ordering::Relaxed);
        return Ok(if has_more_work { Some(Vec::new()) } else { None });
    };
    let decode = |reply: &WatchReply| {
        let mut encoded = Vec::new();
        reply.encode(HeaderFields::default(), &mut encoded);
        WatchResponse::decode(&*encoded).unwrap()
    };
    Ok(Some(replies?.iter().map(decode).collect()))
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}
