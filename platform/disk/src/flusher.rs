//! Background syncing of a file that is being filled, so that its final sync is short.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use crate::File;

/// Syncs a growing file on another thread, so that its writer's last sync has little left to do. Starting
/// the writeback is not enough for that where the device, or a virtual machine's host, has a large cache.
///
/// A flusher guarantees no durability, so the writer must still sync. It must be given a handle of its own:
/// Linux reports a failed write once to each handle, and the writer has to see that error too.
pub struct Flusher(SyncSender<()>);

impl Flusher {
    /// Starts the thread, which ends when the flusher is dropped or a sync fails. There is no thread on a
    /// simulated disk, whose order of events must not depend on one.
    pub fn start(file: Box<dyn File>) -> Flusher {
        let (nudge, nudges) = sync_channel(1);
        if file.os_file().is_some() {
            // Without the thread the writer's own sync only takes longer, so a failure to spawn it is
            // ignored.
            _ = thread::Builder::new().spawn(move || {
                while nudges.recv().is_ok() {
                    if file.sync_data().is_err() {
                        break;
                    }
                }
            });
        }
        Flusher(nudge)
    }

    /// Tells the thread that more has been written. This never waits.
    pub fn nudge(&self) {
        _ = self.0.try_send(());
    }
}
