use base64::prelude::*;
use bytes::Bytes;
use retcd_formats::{EtcdVersion, Refusal};

/// bcrypt reads no further, and etcd refuses longer ones.
pub const PASSWORD_BYTES_MAX: usize = 72;

/// A bcrypt hash as Go writes it. Slow on purpose. `cost` must lie in 4..=31.
pub fn hash_password(password: &str, cost: u32, salt: [u8; 16]) -> String {
    let hash = bcrypt::hash_with_salt(password, cost, salt).expect("the cost was checked with the settings");
    hash.format_for_version(bcrypt::Version::TwoA)
}

pub fn verify_password(password: &str, hash: &[u8]) -> bool {
    str::from_utf8(hash).is_ok_and(|hash| bcrypt::verify(password, hash).unwrap_or(false))
}

/// Hashes the passwords that etcd 3.4 logs in clear. Later versions hash before they propose.
pub(crate) struct Hasher {
    cost: u32,
    salts: fastrand::Rng,
}

impl Hasher {
    pub fn new(cost: u32, seed: u64) -> Hasher {
        Hasher { cost, salts: fastrand::Rng::with_seed(seed) }
    }

    pub(super) fn stored_form(
        &mut self,
        clear: &str,
        hashed: &str,
        rules: EtcdVersion,
    ) -> Result<Bytes, Refusal> {
        if hashed.is_empty() && (!clear.is_empty() || !rules.logs_hashed_passwords()) {
            return Ok(hash_password(clear, self.cost, self.salts.u128(..).to_le_bytes()).into());
        }
        BASE64_STANDARD.decode(hashed).map(Bytes::from).map_err(|_| Refusal::NoPasswordUser)
    }
}
