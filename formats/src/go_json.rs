//! JSON exactly as Go's `encoding/json` writes it. The bytes must match etcd's, because stored JSON is hashed
//! and members compare their hashes.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::FormatError;

pub fn to_string(value: &impl Serialize) -> String {
    let mut json = serde_json::to_string(value).expect("our types have string keys and infallible fields");
    // These characters can occur only inside strings, where Go escapes them to make the JSON safe in HTML.
    for special in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
        json = json.replace(special, &format!("\\u{:04x}", u32::from(special)));
    }
    json
}

/// The text that Go's JSON makes of a string: each byte that is not UTF-8 becomes one U+FFFD.
pub fn text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(std::iter::repeat_n(char::REPLACEMENT_CHARACTER, chunk.invalid().len()));
    }
    text
}

pub fn parse<T: DeserializeOwned>(what: &'static str, json: &[u8]) -> Result<T, FormatError> {
    serde_json::from_slice(json).map_err(|cause| FormatError::new(what, cause))
}

/// Go writes a nil slice as `null`.
pub(crate) fn null_as_empty<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

pub(crate) fn empty_as_null<S: serde::Serializer>(list: &[String], output: S) -> Result<S::Ok, S::Error> {
    (!list.is_empty()).then_some(list).serialize(output)
}

pub(crate) fn is_false(flag: &bool) -> bool {
    !flag
}
