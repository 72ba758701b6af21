//! Divides the process's file descriptors between client, peer and metrics connections. No kind of caller can
//! use up those of another kind, or those needed for the member's files.

use std::sync::Arc;

use retcd_config::MemberConfig;
use retcd_net::Admission;

use crate::limits::open_files_max;

/// A quarter of the descriptors, but no more than this, is reserved for all that is not a client connection.
const RESERVED_MAX: u64 = 16 << 10;
const REMEDY: &str = "close some, or raise the limit on open files";

#[derive(Clone)]
pub struct ConnectionLimits {
    pub clients: Arc<Admission>,
    pub peers: Arc<Admission>,
    pub metrics: Arc<Admission>,
}

impl ConnectionLimits {
    pub fn new(config: &MemberConfig) -> ConnectionLimits {
        let descriptors = open_files_max();
        let reserved = (descriptors / 4).min(RESERVED_MAX);
        let client_descriptors = descriptors - reserved;
        let limit = |count: u64, remedy| Admission::new(count.try_into().unwrap_or(usize::MAX), remedy);
        let clients = if (1..client_descriptors).contains(&config.max_connections) {
            limit(config.max_connections, "close some, or raise --max-connections")
        } else {
            limit(client_descriptors, REMEDY)
        };
        ConnectionLimits {
            clients,
            peers: limit(reserved / 2, REMEDY),
            metrics: limit(reserved / 16, REMEDY),
        }
    }
}
