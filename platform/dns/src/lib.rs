//! Names and addresses, handled as Go handles them. Internal to retcd.
//!
//! [`look_up`] finds a cluster's members in SRV records, and [`names_of`] finds the names of an address. Both ask
//! the servers of `/etc/resolv.conf`, or those in `RETCD_DNS_SERVERS`. [`connect`] dials a host at all the addresses
//! that the system's resolver has for it.
//!
//! ```no_run
//! for target in retcd_dns::look_up(retcd_dns::SrvService::Clients, "example.com", "")? {
//!     println!("{}", target.url());
//! }
//! # Ok::<(), String>(())
//! ```

mod dial;
mod resolver;
mod reverse;
mod srv;

pub use dial::{connect, connect_with};
pub use reverse::names_of;
pub use srv::{SrvRecord, SrvService, look_up};
