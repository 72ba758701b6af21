//! The target for the whole verification of a client's certificates: parsing, the path, its constraints, and
//! revocation.
//!
//! A mutation of a signed certificate would get no further than its signature. So the input holds only
//! what the certificates say, and they are signed here.

use std::sync::LazyLock;

use retcd_testkit::tls::{Key, KeyKind, Signing, der, oid, pem, sequence, signed};
use retcd_tls::verify_client_chain;

use crate::FuzzTarget;

/// A root, an intermediate and a leaf, and then a file of revocation lists. Each part follows a byte that
/// holds its length.
pub const CHAIN: FuzzTarget = FuzzTarget { name: "chain", samples, accepts };

const LEAF: usize = 2;
/// The keys of the root, the intermediate and the leaf, and one that nobody trusts.
static KEYS: LazyLock<[Key; 4]> = LazyLock::new(|| [(); 4].map(|()| Key::generate(KeyKind::Ed25519)));

/// What one certificate says. Each field is the contents of an element in DER.
#[derive(Clone, Copy)]
struct CertificateFields<'a> {
    version: &'a [u8],
    serial: &'a [u8],
    subject: &'a [u8],
    extensions: &'a [u8],
}

fn accepts(mut input: &[u8]) -> bool {
    let mut part = || {
        let len = input.split_off_first().map_or(0, |len| usize::from(*len));
        let (part, rest) = input.split_at(len.min(input.len()));
        input = rest;
        part
    };
    let links = [(); 3].map(|()| CertificateFields {
        version: part(),
        serial: part(),
        subject: part(),
        extensions: part(),
    });
    let revoked = part();

    let [root, middle, leaf] =
        [0, 1, LEAF].map(|height| issue(&links, height, &KEYS[height.saturating_sub(1)]));
    let trusted = pem("CERTIFICATE", &root);
    let passes = |shown: &[&Vec<u8>], revoked: &[u8]| {
        let shown = Vec::from_iter(shown.iter().copied().cloned());
        verify_client_chain(&shown, trusted.as_bytes(), revoked).is_ok()
    };
    if !passes(&[&leaf, &middle], revoked) {
        return false;
    }
    for link in links {
        assert!(matches!(link.version, [0..=2]), "an unknown version passed");
        assert!(matches!(link.serial, [0..=0x7f, ..]), "a negative serial passed");
    }
    assert!(!passes(&[&leaf], revoked), "a leaf passed without its issuer");
    assert!(!passes(&[&issue(&links, LEAF, &KEYS[3]), &middle], revoked), "a forged leaf passed");
    assert!(!passes(&[&leaf, &issue(&links, 1, &KEYS[3])], revoked), "a forged intermediate passed");
    for link in &links[1..] {
        let revoked = [revocation_list(&[9]), revocation_list(link.serial)].concat();
        assert!(!passes(&[&leaf, &middle], &revoked), "a revoked certificate passed");
    }
    true
}

fn issue(links: &[CertificateFields<'_>; 3], height: usize, signer: &Key) -> Vec<u8> {
    let link = links[height];
    let issuer = links[height.saturating_sub(1)];
    let fields = [
        der(0xa0, &der(2, link.version)),
        der(2, link.serial),
        signer.identifier(Signing::Sha256),
        der(0x30, issuer.subject),
        sequence(&[der(0x18, b"20000101000000Z"), der(0x18, b"99990101000000Z")]),
        der(0x30, link.subject),
        KEYS[height].public_der(),
        der(0xa3, &der(0x30, link.extensions)),
    ];
    signed(&fields, signer, Signing::Sha256)
}

/// A list that revokes one serial number. It has no signature, since that is never checked.
fn revocation_list(serial: &[u8]) -> Vec<u8> {
    let nothing = sequence(&[]);
    let time = der(0x17, b"200101000000Z");
    let entries = sequence(&[sequence(&[der(2, serial), time.clone()])]);
    sequence(&[sequence(&[nothing.clone(), nothing.clone(), time, entries]), nothing, der(3, &[0])])
}

fn samples() -> Vec<Vec<u8>> {
    let critical = |id, value: Vec<u8>| sequence(&[oid(id), der(1, &[0xff]), der(4, &value)]);
    let is_ca = critical("2.5.29.19", sequence(&[der(1, &[0xff]), der(2, &[1])]));
    let subtrees = |tag, names: &[(u8, &[u8])]| {
        der(tag, &Vec::from_iter(names.iter().flat_map(|(kind, name)| der(0x30, &der(*kind, name)))))
    };
    let permitted =
        subtrees(0xa0, &[(0x82, b"in.test"), (0x81, b"in.test"), (0x87, &[10, 0, 0, 0, 255, 0, 0, 0])]);
    let excluded = subtrees(0xa1, &[(0x82, b"db.in.test"), (0x81, b"db@in.test"), (0x86, b".db.test")]);
    let names = [
        der(0x82, b"*.web.in.test"),
        der(0x81, b"\"ops\"@in.test"),
        der(0x86, b"spiffe://u@in.test:1/a"),
        der(0x87, &[10, 0, 0, 1]),
    ];
    let policy = |id| critical("2.5.29.32", sequence(&[sequence(&[oid(id)])]));
    let demanding = [
        is_ca.clone(),
        policy("1.2.3.1"),
        critical("2.5.29.33", sequence(&[sequence(&[oid("1.2.3.1"), oid("1.2.3.2")])])),
        critical("2.5.29.36", sequence(&[der(0x80, &[0])])),
        critical("2.5.29.54", der(2, &[0])),
    ];
    let for_clients = critical("2.5.29.37", sequence(&[oid("1.3.6.1.5.5.7.3.2")]));
    let chains = [
        [
            [is_ca.clone(), critical("2.5.29.30", sequence(&[permitted, excluded]))].concat(),
            [is_ca.clone(), critical("2.5.29.15", der(3, &[2, 4]))].concat(),
            critical("2.5.29.17", sequence(&names)),
        ],
        [is_ca, demanding.concat(), [policy("1.2.3.2"), for_clients].concat()],
    ];
    let encode = |chain: [Vec<u8>; 3]| {
        let mut parts = Vec::new();
        for (extensions, serial) in chain.into_iter().zip(1..) {
            let subject = der(0x31, &sequence(&[oid("2.5.4.3"), der(12, &[b'a' + serial])]));
            parts.extend([vec![2], vec![serial], subject, extensions]);
        }
        parts.push(revocation_list(&[9]));
        parts.into_iter().flat_map(|part| [vec![u8::try_from(part.len()).unwrap()], part].concat()).collect()
    };
    chains.map(encode).into()
}
