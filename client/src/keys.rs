//! Ranges of keys, in etcd's form of a `key` and a `range_end`.

use bytes::Bytes;
use retcd_formats::prefix_end;

/// The single zero byte. As a start it is the lowest key, and as an end it means that there is no upper
/// bound.
pub(crate) const OPEN: Bytes = Bytes::from_static(b"\0");

/// One key or a range of keys. A string or bytes convert to that one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys {
    pub(crate) start: Bytes,
    pub(crate) end: Bytes,
}

impl Keys {
    /// Every key.
    pub fn all() -> Keys {
        Keys { start: OPEN, end: OPEN }
    }

    /// Every key that begins with `prefix`.
    pub fn prefix(prefix: impl AsRef<[u8]>) -> Keys {
        Keys { end: prefix_end(prefix.as_ref()).into(), ..Keys::starting_at(prefix) }
    }

    /// Every key from `start` on.
    pub fn starting_at(start: impl AsRef<[u8]>) -> Keys {
        Keys { start: if start.as_ref().is_empty() { OPEN } else { copy(start) }, end: OPEN }
    }

    /// From `start` up to `end`, which is left out. As in etcd, an empty `end` selects only `start`.
    pub fn between(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Keys {
        Keys { start: copy(start), end: copy(end) }
    }

    /// The `key` and the `range_end` of a request.
    pub fn into_bounds(self) -> (Bytes, Bytes) {
        (self.start, self.end)
    }
}

impl<K: AsRef<[u8]>> From<K> for Keys {
    fn from(key: K) -> Keys {
        Keys { start: copy(key), end: Bytes::new() }
    }
}

pub(crate) fn copy(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

pub(crate) fn join(head: &[u8], tail: impl AsRef<[u8]>) -> Bytes {
    [head, tail.as_ref()].concat().into()
}
