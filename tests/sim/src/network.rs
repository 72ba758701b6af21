//! Links that lose, delay, repeat and reorder messages, and can be cut in either direction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use retcd_formats::raftpb::{Message, MessageType};

use crate::coverage::Coverage;

#[derive(Clone)]
pub struct SimPacket {
    pub message: Message,
    /// The db that goes with a snapshot.
    pub db: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Network {
    /// The packets by their time of arrival, and then in the order they were sent.
    under_way: BTreeMap<(Duration, u64), SimPacket>,
    sent: u64,
    /// The links that are cut, each as its sender and its receiver.
    pub cuts: BTreeSet<(u64, u64)>,
    /// The chance of each mishap, for each message.
    pub mishaps_per_mille: u16,
}

impl Network {
    pub fn send(&mut self, packet: SimPacket, now: Duration, rng: &mut Rng, coverage: &mut Coverage) {
        // Raft would log a repeated proposal twice. No transport repeats one, in etcd or here.
        if packet.message.r#type() != MessageType::MsgProp && self.has_mishap(rng) {
            coverage.note("fault: message repeated");
            self.enqueue(packet.clone(), now + Duration::from_millis(rng.u64(..3000)));
        }
        let mut delay = Duration::from_millis(1);
        if self.has_mishap(rng) {
            coverage.note("fault: message delayed");
            delay *= rng.u32(2..2000);
        }
        self.enqueue(packet, now + delay);
    }

    /// The next packet that is due, and whether it gets through.
    pub fn take(
        &mut self,
        now: Duration,
        rng: &mut Rng,
        coverage: &mut Coverage,
    ) -> Option<(SimPacket, bool)> {
        let packet = self.under_way.first_entry().filter(|first| first.key().0 <= now)?.remove();
        let is_lost = self.has_mishap(rng);
        if is_lost {
            coverage.note("fault: message lost");
        }
        let is_cut = self.cuts.contains(&(packet.message.from(), packet.message.to()));
        Some((packet, !is_lost && !is_cut))
    }

    /// Whether a connection between the two can be used, which takes both directions.
    pub fn is_linked(&self, one: u64, other: u64) -> bool {
        !self.cuts.contains(&(one, other)) && !self.cuts.contains(&(other, one))
    }

    fn enqueue(&mut self, packet: SimPacket, arrival: Duration) {
        self.sent += 1;
        self.under_way.insert((arrival, self.sent), packet);
    }

    fn has_mishap(&self, rng: &mut Rng) -> bool {
        rng.u16(..1000) < self.mishaps_per_mille
    }
}
