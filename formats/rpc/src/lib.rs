//! The generated tonic clients for etcd's services. Internal to retcd.
//!
//! Their messages are those of `retcd-formats`, which knows nothing of tonic.
//!
//! ```
//! let status = retcd_rpc::status(retcd_formats::Refusal::Compacted);
//! assert_eq!(status.code(), tonic::Code::OutOfRange);
//! ```

use retcd_formats::Refusal;

include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));
include!(concat!(env!("OUT_DIR"), "/v3electionpb.rs"));
include!(concat!(env!("OUT_DIR"), "/v3lockpb.rs"));

/// A refusal as clients receive it.
pub fn status(refusal: Refusal) -> tonic::Status {
    tonic::Status::new((refusal.code() as i32).into(), refusal.to_string())
}
