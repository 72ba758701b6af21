//! Password hashes, in the forms that etcd logs and stores.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use retcd_formats::{EtcdVersion, Refusal};

/// The longest password. bcrypt reads no further, and etcd refuses longer ones.
pub const PASSWORD_BYTES_MAX: usize = 72;

/// Go's standard base64 needs the padding, but does not mind stray bits in the last digit.
const GO_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

/// Returns a bcrypt hash as Go writes it. This is slow on purpose. `cost` must lie in 4..=31.
pub fn hash_password(password: impl AsRef<[u8]>, cost: u32, salt: [u8; 16]) -> String {
    let hash = bcrypt::hash_with_salt(password, cost, salt).expect("the cost was checked with the settings");
    hash.format_for_version(bcrypt::Version::TwoA)
}

pub fn verify_password(password: impl AsRef<[u8]>, hash: &[u8]) -> bool {
    str::from_utf8(hash).is_ok_and(|hash| bcrypt::verify(password, hash).unwrap_or(false))
}

/// Hashes the passwords that etcd 3.4 logs in clear. Later versions hash before they propose.
pub(crate) struct PasswordHasher {
    cost: u32,
    salts: fastrand::Rng,
}

impl PasswordHasher {
    pub fn new(cost: u32, seed: u64) -> PasswordHasher {
        PasswordHasher { cost, salts: fastrand::Rng::with_seed(seed) }
    }

    /// The hash to store for a logged request, which has either a password in `clear` or a hash in base64 in
    /// `hashed`.
    pub(super) fn stored_form(
        &mut self,
        clear: &[u8],
        hashed: &[u8],
        version: EtcdVersion,
    ) -> Result<Bytes, Refusal> {
        if hashed.is_empty() && (!clear.is_empty() || !version.logs_hashed_passwords()) {
            return Ok(hash_password(clear, self.cost, self.salts.u128(..).to_le_bytes()).into());
        }
        // Go skips line breaks wherever they are, and the `base64` command writes one after 76 digits.
        let digits: Vec<u8> = hashed.iter().copied().filter(|byte| !b"\r\n".contains(byte)).collect();
        GO_BASE64.decode(digits).map(Bytes::from).map_err(|_| Refusal::NoPasswordUser)
    }
}

#[test]
fn a_logged_hash_is_decoded_as_go_decodes_it() {
    let stored = |hashed: &str| {
        PasswordHasher::new(4, 0).stored_form(b"", hashed.as_bytes(), EtcdVersion::NEWEST).ok()
    };
    for hashed in ["YWJjZA==", "YWJj\nZA==\n", "\r\nYWJjZA=\r\n=", "YWJjZB=="] {
        assert_eq!(stored(hashed), Some("abcd".into()), "{hashed:?}");
    }
    for hashed in ["YWJjZA", "YWJjZA=", "YWJj ZA==", "YWJjZA==YQ==", "YWJj-A=="] {
        assert_eq!(stored(hashed), None, "{hashed:?}");
    }
}
