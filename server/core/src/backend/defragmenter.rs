//! Defragments a db that is in use. Each step of the backend stage copies one piece, between its commits.
//! Writes are answered from the log and read from the overlay, so none waits for a piece or for the swap.

use std::sync::Arc;
use std::time::Duration;

use retcd_disk::{Access, Disk, Unlinked};
use retcd_mvcc::{CommittedDb, Committer, DefragmentationProgress};

use super::STAGED_BYTES_MAX;
use crate::inputs::{ApplyInput, BackendRequest};
use crate::{FatalError, Outbox, StageSettings};

/// How long the old db is kept after the swap. By then the views of it are gone.
const RELEASE_DELAY: Duration = Duration::from_secs(1);
/// The old file is then freed by this much after each [`RELEASE_PAUSE`], which is 80 MiB a second, as soon as
/// nobody else has it open.
const RELEASE_BYTES: u64 = 4 << 20;
const RELEASE_PAUSE: Duration = Duration::from_millis(50);

type DefragmentReply = Box<dyn FnOnce(Result<(), String>) + Send>;

pub(crate) struct Defragmenter {
    disk: Arc<dyn Disk>,
    piece_bytes: usize,
    /// What the copy must leave free, so that it never is the reason why the log or a commit fails.
    spare_disk_bytes: u64,
    /// The requests to answer at the end. A defragmentation is under way while there are any.
    waiting: Vec<DefragmentReply>,
    /// How much has been committed since the last piece.
    committed_bytes: usize,
    retired: Option<RetiredDb>,
}

/// The db that was swapped out. The backend unmaps and frees it, so that its last reader does not have to.
struct RetiredDb {
    due: Duration,
    db: Option<Arc<CommittedDb>>,
    file: Option<Unlinked>,
}

impl RetiredDb {
    /// Frees a part of the file, and returns whether there is more to free.
    fn release(&mut self, now: Duration) -> bool {
        self.db = None;
        self.due = now + RELEASE_PAUSE;
        self.file.as_ref().is_some_and(|file| file.shrink(RELEASE_BYTES))
    }
}

impl Defragmenter {
    pub fn new(disk: Arc<dyn Disk>, settings: &StageSettings) -> Defragmenter {
        Defragmenter {
            disk,
            piece_bytes: settings.defragment_piece_bytes,
            spare_disk_bytes: settings.wal_segment_bytes + STAGED_BYTES_MAX as u64,
            waiting: Vec::new(),
            committed_bytes: 0,
            retired: None,
        }
    }

    pub fn request(&mut self, reply: DefragmentReply) {
        self.waiting.push(reply);
    }

    pub fn note_commit(&mut self, bytes: usize) {
        if !self.waiting.is_empty() {
            self.committed_bytes += bytes;
        }
    }

    /// Discards the unfinished copy. The requests stay, so the next step begins a new one.
    pub fn drop_copy(&self, committer: &mut Committer) {
        if !self.waiting.is_empty() {
            committer.abandon_defragmentation();
        }
    }

    /// Discards the unfinished copy, and answers the requests with `cause`.
    pub fn fail(&mut self, committer: &mut Committer, cause: &str) {
        self.drop_copy(committer);
        for reply in self.waiting.drain(..) {
            reply(Err(cause.to_owned()));
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        if self.waiting.is_empty() {
            self.retired.as_ref().map(|retired| retired.due)
        } else {
            Some(Duration::ZERO)
        }
    }

    pub fn step(
        &mut self,
        committer: &mut Committer,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        if let Some(retired) = &mut self.retired
            && retired.due <= now
        {
            let has_more = retired.release(now);
            if !has_more {
                self.retired = None;
            }
        }
        if self.waiting.is_empty() {
            return Ok(());
        }
        // A piece grows by twice what was committed since the last, so the copy catches up however fast the
        // writers are.
        let bytes = self.piece_bytes + 2 * std::mem::take(&mut self.committed_bytes);
        let old = Arc::clone(committer.committed_db());
        let file = self.disk.open(old.reader.path(), Access::Write).ok().map(Unlinked);
        let outcome = match self.check_room(&old, bytes) {
            Err(cause) => {
                committer.abandon_defragmentation();
                Err(cause)
            }
            Ok(()) => match committer.defragment_piece(bytes)? {
                DefragmentationProgress::UnderWay => return Ok(()),
                DefragmentationProgress::Failed(fault) => Err(fault.to_string()),
                DefragmentationProgress::Done => {
                    self.retired = Some(RetiredDb { due: now + RELEASE_DELAY, db: Some(old), file });
                    out.apply
                        .push(ApplyInput::DbCommitted { base: committer.committed_db().clone(), bytes: 0 });
                    Ok(())
                }
            },
        };
        for reply in self.waiting.drain(..) {
            let outcome = outcome.clone();
            // The reply passes through apply behind the new db, so that the client's next look at the size
            // shows it.
            out.apply.push(ApplyInput::Request(BackendRequest::Flush(Box::new(|_| reply(outcome)))));
        }
        Ok(())
    }

    fn check_room(&self, db: &CommittedDb, piece_bytes: usize) -> Result<(), String> {
        let path = db.reader.path();
        let free = self.disk.free_bytes(path).map_err(|error| error.to_string())?;
        if free >= self.spare_disk_bytes + piece_bytes as u64 {
            return Ok(());
        }
        Err(format!(
            "the disk of {} is too full to defragment: it needs about {} bytes for the copy, and {} to spare. \
             Make room, or stop the member and run `retcdutl defrag`",
            path.display(),
            db.reader.in_use_bytes(),
            self.spare_disk_bytes
        ))
    }
}
