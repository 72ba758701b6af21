//! The keys and signatures that Go accepts, in handshakes, certificates and tokens.
//!
//! AWS-LC does nearly all of the work. The `rsa` crate does what its Rust API leaves out: keys of
//! fewer than 2048 bits, and PSS with a salt of any length.

mod private;
mod public;

pub use private::PrivateKey;
pub use public::PublicKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Rsa,
    /// ECDSA on the curve that goes with this hash: P-256, P-384 or P-521.
    Ecdsa(Hash),
    Ed25519,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// PKCS#1 v1.5.
    Rsa(Hash),
    /// PSS with a salt as long as the hash.
    RsaPss(Hash),
    /// PSS that verifies with a salt of any length. It signs as `RsaPss` does.
    RsaPssAnySalt(Hash),
    /// ECDSA with the signature's two numbers in DER.
    Ecdsa(Hash),
    /// ECDSA with the signature's two numbers side by side, each as long as the curve's.
    EcdsaFixed(Hash),
    Ed25519,
}

impl Scheme {
    /// The kind of key that signs with this scheme. An `Ecdsa` signature can also be checked with a key on
    /// another curve.
    pub fn key_kind(self) -> KeyKind {
        match self {
            Scheme::Rsa(_) | Scheme::RsaPss(_) | Scheme::RsaPssAnySalt(_) => KeyKind::Rsa,
            Scheme::Ecdsa(hash) | Scheme::EcdsaFixed(hash) => KeyKind::Ecdsa(hash),
            Scheme::Ed25519 => KeyKind::Ed25519,
        }
    }
}

impl Hash {
    /// Picks this hash's item from three that stand for SHA-256, SHA-384 and SHA-512.
    pub fn pick<T>(self, [sha256, sha384, sha512]: [T; 3]) -> T {
        match self {
            Hash::Sha256 => sha256,
            Hash::Sha384 => sha384,
            Hash::Sha512 => sha512,
        }
    }
}

/// Evaluates the expression with `$digest` as the `rsa` crate's type for this hash.
macro_rules! with_digest {
    ($hash:expr, $digest:ident => $body:expr) => {
        match $hash {
            Hash::Sha256 => {
                type $digest = rsa::sha2::Sha256;
                $body
            }
            Hash::Sha384 => {
                type $digest = rsa::sha2::Sha384;
                $body
            }
            Hash::Sha512 => {
                type $digest = rsa::sha2::Sha512;
                $body
            }
        }
    };
}
use with_digest;
