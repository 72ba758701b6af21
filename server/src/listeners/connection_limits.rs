//! Sharing out the process's file descriptors. No kind of caller can take those of another, or of the files.

use std::sync::Arc;

use retcd_config::Config;
use retcd_net::Admission;

use crate::limits::open_files_max;

/// Clients leave a quarter of the descriptors, but no more than this.
const SPARED_MAX: u64 = 16 << 10;
const REMEDY: &str = "close some, or raise the limit on open files";

#[derive(Clone)]
pub struct ConnectionLimits {
    pub clients: Arc<Admission>,
    pub peers: Arc<Admission>,
    pub metrics: Arc<Admission>,
}

impl ConnectionLimits {
    pub fn new(config: &Config) -> ConnectionLimits {
        let descriptors = open_files_max();
        let spared = (descriptors / 4).min(SPARED_MAX);
        let connection_limits =
            |count: u64, remedy| Admission::new(count.try_into().unwrap_or(usize::MAX), remedy);
        ConnectionLimits {
            clients: match config.max_connections {
                given @ 1.. if given < descriptors - spared => {
                    connection_limits(given, "close some, or raise --max-connections")
                }
                _ => connection_limits(descriptors - spared, REMEDY),
            },
            peers: connection_limits(spared / 2, REMEDY),
            metrics: connection_limits(spared / 16, REMEDY),
        }
    }
}
