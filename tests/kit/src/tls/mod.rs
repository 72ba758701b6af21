//! Certificates made for a test, sound or flawed, and members that use them.
//!
//! ```no_run
//! use retcd_testkit::tls::{Credential, Spec};
//! use retcd_testkit::{Member, program};
//!
//! let ca = Credential::self_signed(&Spec::authority("ca"));
//! let mut members = Member::cluster(3);
//! for member in &mut members {
//!     ca.equip(member);
//!     member.spawn(&program("retcd"), &[]);
//! }
//! for member in &mut members {
//!     member.wait_ready();
//! }
//! assert_eq!(members[0].send("GET /version", &[], "").status, 200);
//! ```

mod client;
mod der;
mod key;
mod spec;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;

pub use self::client::{Fetched, Offer, ResumingClient, Secured, connect};
pub use self::der::{der, oid, pem, sequence};
pub use self::key::{Key, KeyKind, Signing};
pub use self::spec::Spec;
use crate::Member;

/// A certificate and its key, in files that last as long as any clone of this.
#[derive(Clone)]
pub struct Credential {
    /// A PEM file with the certificates of `shown`.
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// The certificate and the intermediate authorities above it, in DER.
    pub shown: Vec<Vec<u8>>,
    pub key: Key,
    is_root: bool,
    subject: Vec<u8>,
    serial: Vec<u8>,
    _dir: Arc<TempDir>,
}

impl Credential {
    pub fn self_signed(spec: &Spec) -> Credential {
        Credential::new(spec, None)
    }

    pub fn issue(&self, spec: &Spec) -> Credential {
        Credential::new(spec, Some(self))
    }

    /// The certificate in PEM, without the authorities above it.
    pub fn pem(&self) -> String {
        pem("CERTIFICATE", &self.shown[0])
    }

    /// Puts a member on mutual TLS for clients and peers under this authority, as kubeadm does. Call it for
    /// every initial member. Returns the member's own certificate. The test's requests show one without a
    /// common name.
    pub fn equip(&self, member: &mut Member) -> Credential {
        let own = self.issue(&Spec::leaf(member.name()));
        for (flag, source) in
            [("cert", &own.cert_file), ("key", &own.key_file), ("trusted-ca", &self.cert_file)]
        {
            for side in ["", "peer-"] {
                let path = member.scratch().join(format!("{side}{flag}.pem"));
                fs::copy(source, &path).unwrap();
                member.add_flags(&[&format!("--{side}{flag}-file={}", path.display())]);
            }
        }
        member.add_flags(&["--client-cert-auth", "--peer-client-cert-auth"]);
        use_https(member, Some(self.issue(&Spec::leaf(""))));
        own
    }

    /// Makes a revocation list in DER. Its next update is due at the start of 2030.
    pub fn revocation_list(&self, revoked: &[&Credential], is_version_1: bool) -> Vec<u8> {
        let time = der(0x17, b"200101000000Z");
        let entries =
            Vec::from_iter(revoked.iter().map(|lost| sequence(&[lost.serial.clone(), time.clone()])));
        let fields = [
            if is_version_1 { Vec::new() } else { der(2, &[1]) },
            self.key.identifier(Signing::Sha256),
            self.subject.clone(),
            time,
            der(0x17, b"300101000000Z"),
            if entries.is_empty() { Vec::new() } else { sequence(&entries) },
        ];
        signed(&fields, &self.key, Signing::Sha256)
    }

    fn new(spec: &Spec, issuer: Option<&Credential>) -> Credential {
        let key = Key::generate(spec.key);
        let subject = spec.subject();
        // Like half of all real serial numbers, this one starts with a set bit, and so needs a zero before it.
        let random = [&[0, 0x80], &fastrand::u64(..).to_be_bytes()[..]].concat();
        let serial = der(2, spec.serial.as_ref().unwrap_or(&random));
        let signer = issuer.map_or(&key, |issuer| &issuer.key);
        let fields = [
            if spec.is_version_1 { Vec::new() } else { der(0xa0, &der(2, &[spec.version - 1])) },
            serial.clone(),
            signer.identifier(spec.signing),
            issuer.map_or(&subject, |issuer| &issuer.subject).clone(),
            spec.validity(),
            subject.clone(),
            key.public_der(),
            if spec.is_version_1 && spec.critical.is_empty() { Vec::new() } else { spec.extensions() },
        ];
        let mut shown = vec![signed(&fields, signer, spec.signing)];
        if let Some(issuer) = issuer
            && !issuer.is_root
        {
            shown.extend_from_slice(&issuer.shown);
        }

        let dir = TempDir::new().unwrap();
        let cert_file = dir.path().join("cert.pem");
        let key_file = dir.path().join("key.pem");
        fs::write(&cert_file, String::from_iter(shown.iter().map(|link| pem("CERTIFICATE", link)))).unwrap();
        fs::write(&key_file, key.usual_pem()).unwrap();
        let is_root = issuer.is_none();
        Credential { cert_file, key_file, shown, key, is_root, subject, serial, _dir: Arc::new(dir) }
    }
}

/// Turns a member's URLs to `https`. The test's own requests then show `caller`.
pub fn use_https(member: &mut Member, caller: Option<Credential>) {
    member.use_https(move |address| Ok(Box::new(connect(address, caller.as_ref())?)));
}

/// A certificate or a revocation list with these fields.
pub fn signed(fields: &[Vec<u8>], key: &Key, signing: Signing) -> Vec<u8> {
    let body = sequence(fields);
    let signature = der(3, &[&[0], &key.sign(signing, &body)[..]].concat());
    sequence(&[body, key.identifier(signing), signature])
}
