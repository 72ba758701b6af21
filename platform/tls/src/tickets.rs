//! Session tickets, by which a client resumes without a full handshake.
//!
//! A ticket must admit nobody whom a full handshake would refuse. The key that seals it belongs to one
//! [`TlsMaterial`], so any change to a certificate, CA or CRL file voids all tickets. Each also ends when a certificate
//! that it rests on expires. The client then gets a full handshake, in which it can show a renewed certificate.

use std::fmt;
use std::sync::{Arc, OnceLock};

use rustls::server::ProducesTickets;
use x509_parser::time::ASN1Time;

use crate::material::TlsMaterial;
use crate::verify::ChainVerifier;

/// Issues and opens the tickets of one handshake. Each ticket holds its expiry, in seconds since 1970, before
/// the session itself.
pub struct Tickets {
    key: Arc<dyn ProducesTickets>,
    verifier: Arc<ChainVerifier>,
    /// The end of the ticket that the client has offered. A ticket that follows from it lasts no longer.
    offered_end: OnceLock<i64>,
}

impl Tickets {
    /// Returns `None` if no key can be made.
    pub fn new(material: &TlsMaterial, verifier: &Arc<ChainVerifier>) -> Option<Arc<Tickets>> {
        let key = material.ticket_key.get()?;
        Some(Arc::new(Tickets { key, verifier: Arc::clone(verifier), offered_end: OnceLock::new() }))
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.key.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let longest = ASN1Time::now().timestamp() + i64::from(self.lifetime());
        let ends = [self.verifier.first_expiry(), self.offered_end.get().copied()];
        let end = ends.into_iter().flatten().fold(longest, i64::min);
        self.key.encrypt(&[&end.to_be_bytes(), session].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let plain = self.key.decrypt(ticket)?;
        let (end, session) = plain.split_first_chunk()?;
        let end = i64::from_be_bytes(*end);
        if ASN1Time::now().timestamp() >= end {
            return None;
        }
        _ = self.offered_end.set(end);
        Some(session.to_vec())
    }
}

impl fmt::Debug for Tickets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tickets").finish_non_exhaustive()
    }
}
