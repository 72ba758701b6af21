//! How one part of a member hands batches to another, be that a thread or a task.

use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use retcd_core::{ApplyInput, BackendInput, RaftInput, WalWriterInput};

use super::dispatch::Event;

/// It has no bound of its own: Raft bounds the bytes of all entries between proposal and apply.
pub struct Mailbox<T>(Mutex<Contents<T>>);

struct Contents<T> {
    items: Vec<T>,
    reader: Option<Waker>,
    is_closed: bool,
}

/// All the mailboxes of a member.
#[derive(Default)]
pub struct Mailboxes {
    pub raft: Mailbox<RaftInput>,
    pub wal_writer: Mailbox<WalWriterInput>,
    pub apply: Mailbox<ApplyInput>,
    pub backend: Mailbox<BackendInput>,
    pub dispatcher: Mailbox<Event>,
}

impl<T> Mailbox<T> {
    /// Once it is closed, items are dropped, which tells whoever waits for them.
    pub fn post(&self, items: impl IntoIterator<Item = T>) {
        self.leave(items);
        self.wake_reader();
    }

    /// Posts without waking the reader. The caller must do that, or take the items itself.
    pub fn leave(&self, items: impl IntoIterator<Item = T>) {
        let mut contents = self.0.lock();
        if !contents.is_closed {
            contents.items.extend(items);
        }
    }

    /// If there is anything to read.
    pub fn wake_reader(&self) {
        let mut contents = self.0.lock();
        let reader = if contents.items.is_empty() { None } else { contents.reader.take() };
        drop(contents);
        reader.into_iter().for_each(Waker::wake);
    }

    /// Even if there is nothing to read.
    pub fn rouse_reader(&self) {
        let reader = self.0.lock().reader.take();
        reader.into_iter().for_each(Waker::wake);
    }

    /// Everything that is there, or `None` once it is closed.
    pub fn poll_take(&self, context: &Context<'_>) -> Poll<Option<Vec<T>>> {
        let mut contents = self.0.lock();
        if contents.items.is_empty() && !contents.is_closed {
            contents.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready((!contents.is_closed).then(|| std::mem::take(&mut contents.items)))
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().items)
    }

    fn close(&self) {
        let closed = Contents { items: Vec::new(), reader: None, is_closed: true };
        let Contents { reader, .. } = std::mem::replace(&mut *self.0.lock(), closed);
        reader.into_iter().for_each(Waker::wake);
    }
}

impl<T> Default for Mailbox<T> {
    fn default() -> Mailbox<T> {
        Mailbox(Mutex::new(Contents { items: Vec::new(), reader: None, is_closed: false }))
    }
}

impl Mailboxes {
    /// Those whom a client waits for come first.
    pub fn wake_readers(&self) {
        self.wal_writer.wake_reader();
        self.raft.wake_reader();
        self.apply.wake_reader();
        self.dispatcher.wake_reader();
        self.backend.wake_reader();
    }

    /// Ends every stage after its current step.
    pub fn close(&self) {
        self.raft.close();
        self.wal_writer.close();
        self.apply.close();
        self.backend.close();
        self.dispatcher.close();
    }
}
