//! The target for the certificate parser, which reads what an unauthenticated client presents in a handshake.

use retcd_testkit::tls::{Credential, KeyKind, Signing, Spec, der, oid, pem, sequence};
use retcd_tls::keys::{Hash, PublicKey, Scheme};

use crate::FuzzTarget;

/// The input is a certificate in DER. It is parsed in full for its key, which then verifies a signature.
pub const CERTIFICATE: FuzzTarget = FuzzTarget {
    name: "certificate",
    samples,
    accepts: |bytes| {
        let Some(key) = PublicKey::from_pem(pem("CERTIFICATE", bytes).as_bytes()) else { return false };
        for scheme in [Scheme::Rsa, Scheme::RsaPssAnySalt, Scheme::Ecdsa] {
            key.verify(scheme(Hash::Sha256), b"message", &bytes[bytes.len().saturating_sub(128)..]);
        }
        true
    },
};

fn samples() -> Vec<Vec<u8>> {
    let subtrees = [der(0x82, b".in.test"), der(0x87, &[10, 0, 0, 0, 255, 0, 0, 0])].map(|it| der(0x30, &it));
    let critical = vec![
        ("2.5.29.30", sequence(&[der(0xa0, &subtrees[0]), der(0xa1, &subtrees[1])])),
        ("2.5.29.32", sequence(&[sequence(&[oid("1.2.3.4")])])),
        ("2.5.29.33", sequence(&[sequence(&[oid("1.2.3.4"), oid("1.2.3.5")])])),
        ("2.5.29.36", sequence(&[der(0x80, &[1])])),
    ];
    let specs = [
        Spec { names: vec!["*.in.test", "::1", "ops@in.test", "spiffe://in.test"], ..Spec::leaf("leaf") },
        Spec { key: KeyKind::Rsa(1024), signing: Signing::Pss, critical, ..Spec::authority("ca") },
        Spec { key: KeyKind::Ed25519, is_version_1: true, common_name_tag: 30, ..Spec::leaf("old") },
    ];
    specs.map(|spec| Credential::self_signed(&spec).shown.remove(0)).into()
}
