//! The certificates, authorities and revocation lists that handshakes use. A [`TlsMaterial`] is never changed:
//! `reload` makes a new one, with a new ticket key, whenever a file changes.

use std::sync::{Arc, OnceLock};

use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::server::ProducesTickets;

use crate::chain::Anchors;
use crate::files::TlsIdentity;
use crate::protocol::TlsProtocol;
use crate::revocations::RevocationLists;

/// Everything that a handshake is configured from, as the files held it at one moment.
pub struct TlsMaterial {
    pub protocol: TlsProtocol,
    pub identity: Option<Arc<TlsIdentity>>,
    /// `None` if the other end is not verified.
    pub anchors: Option<Arc<Anchors>>,
    pub revocations: Option<Arc<RevocationLists>>,
    pub ticket_key: TicketKey,
}

/// The key that encrypts tickets. It is made at its first use, since a side that only dials needs none.
#[derive(Default)]
pub struct TicketKey(OnceLock<Option<Arc<dyn ProducesTickets>>>);

impl TicketKey {
    /// Returns `None` if no key can be made.
    pub fn get(&self) -> Option<Arc<dyn ProducesTickets>> {
        self.0.get_or_init(|| Ticketer::new().ok()).clone()
    }
}
