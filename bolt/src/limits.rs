//! The limits on the length of keys and values.

/// The longest key or bucket name, which is the same as in bbolt.
pub const KEY_BYTES_MAX: usize = 32_768;

/// The longest value, which is the same as in bbolt.
pub const VALUE_BYTES_MAX: usize = (1 << 31) - 2;
