//! The [`PeerTransport`], which keeps a link to each peer in step with the cluster's members, and routes each
//! outgoing message to the link of its recipient.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;
use retcd_bolt::ReadTx;
use retcd_formats::raftpb::Message;
use retcd_formats::{Member, MemberId};
use tokio::runtime::Handle;

use crate::link::PeerLink;
use crate::{LocalPeer, StreamKind, probe, reader, snapshot};

/// How many links are kept to senders that this member does not know as members.
const REMOTES_MAX: usize = 32;

pub struct PeerTransport {
    pub(crate) local: Arc<LocalPeer>,
    runtime: Handle,
    links: RwLock<PeerLinks>,
}

#[derive(Default)]
struct PeerLinks {
    members: BTreeMap<MemberId, Arc<PeerLink>>,
    /// Senders that this member's log has not introduced yet. One may be a leader that joined while this
    /// member was away. They are only answered, and never dialed for streams.
    remotes: BTreeMap<MemberId, Arc<PeerLink>>,
}

impl PeerTransport {
    /// All the transport's background work runs on `runtime`.
    pub fn new(local: LocalPeer, runtime: Handle) -> PeerTransport {
        PeerTransport { local: Arc::new(local), runtime, links: RwLock::default() }
    }

    /// Connects to all these members but this one, and closes the links to former members.
    pub fn set_members<'a>(&self, members: impl IntoIterator<Item = &'a Member>) {
        let _runtime = self.runtime.enter();
        let mut links = self.links.write();
        let mut old = std::mem::take(&mut links.members);
        for member in members.into_iter().filter(|member| member.id != self.local.member) {
            let known = old.remove(&member.id);
            let link = if let Some(link) = &known {
                Arc::clone(link)
            } else if let Some(link) = links.remotes.remove(&member.id) {
                link
            } else {
                Arc::new(PeerLink::new(member.id, Arc::clone(&self.local)))
            };
            let has_moved = link.set_urls(&member.peer_urls);
            if known.is_some() && has_moved {
                tracing::info!("updated-remote-peer-id" = %member.id, "updated-remote-peer-urls" = ?member.peer_urls, "updated remote peer");
            }
            if known.is_none() {
                tracing::info!("remote-peer-id" = %member.id, "remote-peer-urls" = ?member.peer_urls, "added remote peer");
                for kind in StreamKind::ALL {
                    link.spawn(reader::read_forever(Arc::clone(&link), kind));
                }
                link.spawn(probe::probe_forever(Arc::clone(&link)));
                tracing::info!("remote-peer-id" = %member.id, "started remote peer");
            }
            links.members.insert(member.id, link);
        }
        for link in old.values() {
            link.close();
            tracing::info!("removed-remote-peer-id" = %link.id, "removed remote peer");
        }
    }

    /// Queues the messages without waiting. A peer whose message is dropped is reported to the host as
    /// unreachable.
    pub fn send(&self, messages: &[Message]) {
        let _runtime = self.runtime.enter();
        for message in messages {
            let to = MemberId(message.to());
            let Some(link) = self.link(to) else {
                self.local.host.report_unreachable(to);
                continue;
            };
            let is_queued = link.send(message);
            if !is_queued {
                link.report_dropped();
            }
        }
    }

    pub fn send_snapshot(&self, message: Message, db: ReadTx) {
        let _runtime = self.runtime.enter();
        let to = MemberId(message.to());
        match self.link(to) {
            Some(link) => link.spawn(snapshot::send(Arc::clone(&link), message, db)),
            None => {
                let arrived = false;
                self.local.host.report_snapshot(to, arrived);
            }
        }
    }

    /// Since when a peer has answered without a break.
    pub fn active_since(&self, id: MemberId) -> Option<Instant> {
        self.member_link(id)?.active_since()
    }

    /// Ends every stream and all background work.
    pub fn close(&self) {
        let PeerLinks { members, remotes } = std::mem::take(&mut *self.links.write());
        for link in members.values().chain(remotes.values()) {
            link.close();
        }
    }

    pub(crate) fn member_link(&self, id: MemberId) -> Option<Arc<PeerLink>> {
        self.links.read().members.get(&id).cloned()
    }

    pub(crate) fn link(&self, id: MemberId) -> Option<Arc<PeerLink>> {
        let links = self.links.read();
        links.members.get(&id).or_else(|| links.remotes.get(&id)).cloned()
    }

    /// Records the URLs of a sender that is not a known member, so that it can be answered.
    pub(crate) fn add_remote(&self, id: MemberId, urls: &str) {
        let mut links = self.links.write();
        if id == self.local.member || links.members.contains_key(&id) {
            return;
        }
        let needs_room = links.remotes.len() == REMOTES_MAX && !links.remotes.contains_key(&id);
        if needs_room && let Some((_, evicted)) = links.remotes.pop_first() {
            evicted.close();
        }
        let urls: Vec<_> = urls.split(',').map(str::to_owned).collect();
        let link = links.remotes.entry(id).or_insert_with(|| {
            tracing::info!("remote-peer-id" = %id, "remote-peer-urls" = ?urls, "added new remote peer");
            Arc::new(PeerLink::new(id, Arc::clone(&self.local)))
        });
        link.set_urls(&urls);
    }
}
