//! The requests of the KV service. A read appends its encoded response to the caller's buffer, so that
//! a stored value is copied once, from its page to the answer. A write gives a [`WriteAnswer`].

mod answer;
mod memory_estimate;
mod needed_rows;
mod range;
mod range_set;
mod txn;
pub mod validate;
mod write;

use prost::Message;
use retcd_formats::etcdserverpb::ResponseHeader;
use retcd_formats::{Revision, Term, wire};

pub use self::answer::{AnswerFrame, DeferredRead, Outline, WriteAnswer};
pub use self::memory_estimate::MemoryEstimate;
pub use self::range::RangeCursor;
pub use self::txn::{TxnPlan, is_read_only, is_serializable, ranges_of, reads_history};

/// What a response header says besides the revision. The default is for responses inside a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeaderFields {
    pub cluster_id: u64,
    pub member_id: u64,
    pub raft_term: Term,
}

impl HeaderFields {
    pub fn header(self, revision: Revision) -> ResponseHeader {
        ResponseHeader {
            cluster_id: self.cluster_id,
            member_id: self.member_id,
            revision: revision.0,
            raft_term: self.raft_term.0,
        }
    }

    /// Appends the header, which is field 1 of every response.
    pub fn put_header(self, revision: Revision, out: &mut Vec<u8>) {
        let header = self.header(revision);
        wire::put_prefix(out, 1, header.encoded_len());
        header.encode_raw(out);
    }

    /// The number of bytes that [`HeaderFields::put_header`] appends.
    fn header_len(self, revision: Revision) -> usize {
        wire::encoded_len(1, self.header(revision).encoded_len())
    }
}
