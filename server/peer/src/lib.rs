//! etcd's peer protocol, to which retcd members add only the requests in [`healing`]. Internal to retcd.
//!
//! The receiver of messages is the one that dials: a member requests two streams from each peer, which are
//! endless HTTP responses, and the peer writes its Raft messages into them. While no stream is open, each
//! message is sent in a POST. Every queue is bounded, and what does not fit is dropped, because Raft sends it
//! again.
//!
//! [`PeerTransport`] carries Raft messages and snapshots, and [`PeerClient`] asks peers everything else.
//!
//! ```
//! use retcd_formats::MemberId;
//! use retcd_peer::{StreamDecoder, StreamKind};
//!
//! let message = retcd_formats::raftpb::Message { to: Some(2), from: Some(1), ..Default::default() };
//! let mut sent = Vec::new();
//! StreamKind::General.encode(&message, &mut sent);
//!
//! let mut decoder = StreamDecoder::new(StreamKind::General, MemberId(1), MemberId(2));
//! decoder.feed(&sent);
//! assert_eq!(decoder.next_message()?, Some(message));
//! # Ok::<(), retcd_formats::FormatError>(())
//! ```

mod codec;
mod endpoints;
pub mod healing;
mod link;
mod local;
mod outbound;
mod probe;
pub mod queries;
mod reader;
mod snapshot;
mod throttle;
mod transport;

pub use codec::{StreamDecoder, StreamKind};
pub use local::{CLUSTER_ID, LocalPeer, TransportHost, WRONG_CLUSTER, mark_as_retcd};
pub use queries::{PeerClient, QueryError};
pub use throttle::Throttle;
pub use transport::PeerTransport;
