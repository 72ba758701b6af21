//! A request for the log in borrowed form, as it is checked, applied and described.

use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};

/// A request for the log, of either kind.
#[derive(Clone, Copy)]
pub enum WriteRequest<'a> {
    Store(&'a StoreRequest),
    Admin(&'a AdminRequest),
}
