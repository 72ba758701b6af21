//! Certificates made for a test, sound or flawed, and members that use them.
//!
//! ```no_run
//! use retcd_testkit::tls::{Credential, Spec};
//! use retcd_testkit::{Member, program};
//!
//! let (ca, mut members) = (Credential::self_signed(&Spec::authority("ca")), Member::cluster(3));
//! for member in &mut members {
//!     ca.equip(member);
//!     member.spawn(&program("retcd"), &[]);
//! }
//! members.iter_mut().for_each(Member::wait_ready);
//! assert_eq!(members[0].send("GET /version", &[], "").status, 200);
//! ```

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use openssl::asn1::{Asn1Object, Asn1OctetString, Asn1Time};
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::rsa::Rsa;
use openssl::sign::Signer;
use openssl::ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslStream};
use openssl::x509::extension::{BasicConstraints, ExtendedKeyUsage, SubjectAlternativeName};
use openssl::x509::{X509, X509Extension, X509Name};
use tempfile::TempDir;

use crate::{Member, http};

#[derive(Clone, Copy, Debug)]
pub enum KeyKind {
    Rsa(u32),
    Ec(Nid),
    Ed25519,
}

/// What a certificate is to say.
#[derive(Clone)]
pub struct Spec {
    /// Empty for none.
    pub common_name: String,
    pub key: KeyKind,
    pub digest: MessageDigest,
    /// Version 1 has no extensions, so it drops all that follows `days`.
    pub is_version_1: bool,
    /// Counted from now.
    pub days: Range<i64>,
    pub is_ca: bool,
    pub path_len_max: Option<u32>,
    pub names: Vec<&'static str>,
    pub usages: Vec<&'static str>,
    /// Further critical extensions: an OID and its DER.
    pub critical: Vec<(&'static str, Vec<u8>)>,
}

/// A certificate and its key, in files that last as long as any clone of this.
#[derive(Clone)]
pub struct Credential {
    /// With the intermediate authorities above it.
    pub cert_file: PathBuf,
    /// PKCS#1 for RSA and SEC1 for ECDSA, as kubeadm and cfssl write them.
    pub key_file: PathBuf,
    pub certificate: X509,
    pub key: PKey<Private>,
    /// What a certificate issued by this one is sent with.
    chain: Vec<X509>,
    _dir: Arc<TempDir>,
}

impl Spec {
    /// Good for a server or a client on this machine.
    pub fn leaf(common_name: &str) -> Spec {
        Spec {
            common_name: common_name.to_owned(),
            key: KeyKind::Ec(Nid::X9_62_PRIME256V1),
            digest: MessageDigest::sha256(),
            is_version_1: false,
            days: -1..365,
            is_ca: false,
            path_len_max: None,
            names: vec!["127.0.0.1", "localhost"],
            usages: vec!["serverAuth", "clientAuth"],
            critical: Vec::new(),
        }
    }

    pub fn authority(common_name: &str) -> Spec {
        Spec { is_ca: true, names: Vec::new(), usages: Vec::new(), ..Spec::leaf(common_name) }
    }
}

impl KeyKind {
    pub fn generate(self) -> PKey<Private> {
        let key = match self {
            KeyKind::Rsa(bits) => Rsa::generate(bits).and_then(PKey::from_rsa),
            KeyKind::Ec(curve) => {
                EcKey::generate(&EcGroup::from_curve_name(curve).unwrap()).and_then(PKey::from_ec_key)
            }
            KeyKind::Ed25519 => PKey::generate_ed25519(),
        };
        key.unwrap()
    }
}

impl Credential {
    pub fn self_signed(spec: &Spec) -> Credential {
        Credential::new(spec, None).unwrap()
    }

    pub fn issue(&self, spec: &Spec) -> Credential {
        Credential::new(spec, Some(self)).unwrap()
    }

    /// Puts a member on mutual TLS for clients and peers under this authority, as kubeadm does. Do it
    /// to every founder. The result is the member's own certificate; the test calls without a CN.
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

    /// In DER. This authority's key must be ECDSA.
    pub fn revocation_list(&self, revoked: &[&Credential], is_version_1: bool) -> Vec<u8> {
        let (ecdsa_with_sha256, time) =
            (der(0x30, &der(6, b"\x2a\x86\x48\xce\x3d\x04\x03\x02")), der(0x17, b"200101000000Z"));
        let entry = |credential: &&Credential| {
            let serial = credential.certificate.serial_number().to_bn().unwrap().to_vec();
            der(0x30, &[der(2, &serial), time.clone()].concat())
        };
        let entries: Vec<u8> = revoked.iter().flat_map(entry).collect();
        let fields = [
            if is_version_1 { Vec::new() } else { der(2, &[1]) },
            ecdsa_with_sha256.clone(),
            self.certificate.subject_name().to_der().unwrap(),
            time.clone(),
            if entries.is_empty() { Vec::new() } else { der(0x30, &entries) },
        ];
        let signed = der(0x30, &fields.concat());
        let signature =
            Signer::new(MessageDigest::sha256(), &self.key).unwrap().sign_oneshot_to_vec(&signed).unwrap();
        der(0x30, &[signed, ecdsa_with_sha256, der(3, &[&[0], &signature[..]].concat())].concat())
    }

    fn new(spec: &Spec, issuer: Option<&Credential>) -> Result<Credential, ErrorStack> {
        let key = spec.key.generate();
        let certificate = sign(spec, &key, issuer)?;
        let shown: Vec<_> = [&certificate]
            .into_iter()
            .chain(issuer.iter().flat_map(|issuer| &issuer.chain))
            .cloned()
            .collect();
        let key_pem = match spec.key {
            KeyKind::Rsa(_) => key.rsa()?.private_key_to_pem()?,
            KeyKind::Ec(_) => key.ec_key()?.private_key_to_pem()?,
            KeyKind::Ed25519 => key.private_key_to_pem_pkcs8()?,
        };
        let dir = TempDir::new().unwrap();
        let (cert_file, key_file) = (dir.path().join("cert.pem"), dir.path().join("key.pem"));
        fs::write(&cert_file, shown.iter().flat_map(|link| link.to_pem().unwrap()).collect::<Vec<_>>())
            .unwrap();
        fs::write(&key_file, key_pem).unwrap();
        let chain = if issuer.is_some() { shown } else { Vec::new() };
        Ok(Credential { cert_file, key_file, certificate, key, chain, _dir: Arc::new(dir) })
    }
}

/// Turns a member's URLs to `https`. The test's own requests then show `caller`.
pub fn use_https(member: &mut Member, caller: Option<Credential>) {
    member.use_https(move |address| Ok(Box::new(connect(address, caller.as_ref(), |_| {})?)));
}

/// It accepts any server. In TLS 1.3 a refusal of `caller` shows only at the first read.
pub fn connect(
    address: SocketAddr,
    caller: Option<&Credential>,
    adjust: impl FnOnce(&mut SslContextBuilder),
) -> io::Result<SslStream<TcpStream>> {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_security_level(0);
    if let Some(caller) = caller {
        context.set_certificate_chain_file(&caller.cert_file)?;
        context.set_private_key(&caller.key)?;
    }
    adjust(&mut context);
    Ssl::new(&context.build())?.connect(http::connect(address)?).map_err(io::Error::other)
}

/// One element of DER.
pub fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    let len = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![short],
        [0, long] => vec![0x81, long],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &len[..], contents].concat()
}

fn sign(spec: &Spec, key: &PKey<Private>, issuer: Option<&Credential>) -> Result<X509, ErrorStack> {
    let (mut name, mut serial) = (X509Name::builder()?, BigNum::new()?);
    name.append_entry_by_nid(Nid::ORGANIZATIONNAME, "test")?;
    if !spec.common_name.is_empty() {
        name.append_entry_by_nid(Nid::COMMONNAME, &spec.common_name)?;
    }
    serial.rand(63, MsbOption::ONE, false)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let (name, mut certificate) = (name.build(), X509::builder()?);
    certificate.set_serial_number(&*serial.to_asn1_integer()?)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(issuer.map_or(&name, |issuer| issuer.certificate.subject_name()))?;
    certificate.set_not_before(&*Asn1Time::from_unix(now + spec.days.start * 86_400)?)?;
    certificate.set_not_after(&*Asn1Time::from_unix(now + spec.days.end * 86_400)?)?;
    certificate.set_pubkey(key)?;
    if !spec.is_version_1 {
        certificate.set_version(2)?;
        let extensions = extensions(spec, &certificate.x509v3_context(None, None))?;
        extensions.into_iter().try_for_each(|extension| certificate.append_extension(extension))?;
    }
    let signer = issuer.map_or(key, |issuer| &issuer.key);
    certificate.sign(signer, if signer.id() == Id::ED25519 { MessageDigest::null() } else { spec.digest })?;
    Ok(certificate.build())
}

fn extensions(
    spec: &Spec,
    context: &openssl::x509::X509v3Context<'_>,
) -> Result<Vec<X509Extension>, ErrorStack> {
    let (mut constraints, mut names, mut usages) =
        (BasicConstraints::new(), SubjectAlternativeName::new(), ExtendedKeyUsage::new());
    if spec.is_ca {
        constraints.ca();
    }
    if let Some(len) = spec.path_len_max {
        constraints.pathlen(len);
    }
    for name in &spec.names {
        _ = if name.parse::<IpAddr>().is_ok() { names.ip(name) } else { names.dns(name) };
    }
    spec.usages.iter().for_each(|usage| _ = usages.other(usage));
    let raw = |(id, value): &(&str, Vec<u8>)| {
        X509Extension::new_from_der(
            &*Asn1Object::from_str(id)?,
            true,
            &*Asn1OctetString::new_from_bytes(value)?,
        )
    };
    let usual = [
        Some(constraints.critical().build()),
        (!spec.names.is_empty()).then(|| names.build(context)),
        (!spec.usages.is_empty()).then(|| usages.build()),
    ];
    usual.into_iter().flatten().chain(spec.critical.iter().map(raw)).collect()
}
