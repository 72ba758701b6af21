use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use crate::File;

/// Syncs a growing file on another thread, so that its writer's last sync has little left to do. Starting
/// the writeback is not enough for that where the device, or a virtual machine's host, has a large cache.
///
/// It promises nothing. It must be given a handle of its own: Linux reports a failed write once to each,
/// and the writer has to hear of it.
pub struct Flusher(SyncSender<()>);

impl Flusher {
    /// It does nothing on a simulated disk, whose order of events must not depend on a thread.
    pub fn start(file: Box<dyn File>) -> Flusher {
        let (nudge, nudges) = sync_channel(1);
        if file.os_file().is_some() {
            _ = thread::Builder::new().spawn(move || nudges.iter().try_for_each(|()| file.sync_data()));
        }
        Flusher(nudge)
    }

    /// More has been written. This never waits.
    pub fn nudge(&self) {
        _ = self.0.try_send(());
    }
}
