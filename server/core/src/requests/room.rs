//! Writes that have outrun the defragmentation which will bring the db back under its quota. Each waits until it
//! is clear whether there is room for it, and at most for the request timeout.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;

use crate::quota::Room;
use crate::{Quota, SharedState, StageSettings};

pub(super) struct RoomWaiters {
    shared: Arc<SharedState>,
    quota: Quota,
    timeout: Duration,
    waiters: Vec<RoomWaiter>,
}

struct RoomWaiter {
    needed_bytes: u64,
    responder: oneshot::Sender<bool>,
    deadline: Duration,
}

impl RoomWaiters {
    pub fn new(shared: Arc<SharedState>, settings: &StageSettings) -> RoomWaiters {
        RoomWaiters {
            shared,
            quota: settings.quota,
            timeout: settings.request_timeout(),
            waiters: Vec::new(),
        }
    }

    pub fn submit(&mut self, needed_bytes: u64, responder: oneshot::Sender<bool>, now: Duration) {
        self.answer_or_wait(RoomWaiter { needed_bytes, responder, deadline: now + self.timeout }, now);
    }

    /// Tells each waiter whether there is room for it, if that has become clear or its time is up.
    pub fn answer(&mut self, now: Duration) {
        for waiter in std::mem::take(&mut self.waiters) {
            self.answer_or_wait(waiter, now);
        }
    }

    fn answer_or_wait(&mut self, waiter: RoomWaiter, now: Duration) {
        match self.quota.room_for(waiter.needed_bytes, &self.shared) {
            Room::AfterDefragmentation if now < waiter.deadline => self.waiters.push(waiter),
            room => _ = waiter.responder.send(room == Room::Available),
        }
    }
}
