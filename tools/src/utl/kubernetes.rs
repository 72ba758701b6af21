//! Decodes the objects that kube-apiserver stores. Every kind begins with the same metadata, so that much can
//! be named without the kind's schema. The other fields are shown by number.

use std::collections::BTreeMap;

use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::Value as Json;

use crate::value::{Record, Value};

const PROTOBUF_MARK: &[u8] = b"k8s\0";
const ENCRYPTION_MARK: &[u8] = b"k8s:enc:";
const DEPTH_MAX: usize = 16;

#[derive(Clone, Copy)]
enum RawField<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// A protobuf message of unknown type: the occurrences of each field, by its number.
struct RawMessage<'a>(BTreeMap<u32, Vec<RawField<'a>>>);

/// Whether the value begins with one of the prefixes that kube-apiserver writes.
pub(super) fn is_marked(value: &[u8]) -> bool {
    value.starts_with(PROTOBUF_MARK) || value.starts_with(ENCRYPTION_MARK)
}

/// `None` unless the value is a whole Kubernetes object, or an encrypted one.
pub(super) fn describe(value: &[u8]) -> Option<Record> {
    if let Some(envelope) = value.strip_prefix(PROTOBUF_MARK) {
        from_protobuf(envelope)
    } else if let Some(sealed) = value.strip_prefix(ENCRYPTION_MARK) {
        let mut parts = sealed.splitn(4, |&byte| byte == b':');
        let [provider, _version, key_name, ciphertext] =
            [parts.next()?, parts.next()?, parts.next()?, parts.next()?];
        let record = Record::default().with("encrypted_by", text(provider)).with("key_name", text(key_name));
        Some(record.with("bytes", ciphertext.len() as u64))
    } else {
        from_json(value)
    }
}

/// Decodes a `runtime.Unknown` envelope, which has the type in field 1 and the object in field 2.
fn from_protobuf(envelope: &[u8]) -> Option<Record> {
    let envelope = RawMessage::parse(envelope)?;
    let type_meta = envelope.message(1)?;
    let mut object = envelope.message(2)?;
    let metadata = object.message(1).map(metadata);
    if metadata.is_some() {
        object.0.remove(&1);
    }
    let record = Record::default().with("kind", text(type_meta.bytes(2)?));
    let record = record.with("apiVersion", text(type_meta.bytes(1)?)).with_some("metadata", metadata);
    Some(record.with("fields", object.by_number(0)))
}

/// Custom resources are stored as JSON.
fn from_json(value: &[u8]) -> Option<Record> {
    let mut object: serde_json::Map<String, Json> = serde_json::from_slice(value).ok()?;
    let (Json::String(kind), Json::String(version)) = (object.remove("kind")?, object.remove("apiVersion")?)
    else {
        return None;
    };
    let record = Record::default().with("kind", kind).with("apiVersion", version);
    Some(record.with("metadata", json(object.remove("metadata")?)).with("fields", json(object.into())))
}

/// `ObjectMeta`, less the fields that are not set.
fn metadata(message: RawMessage<'_>) -> Record {
    let texts = |number, label| {
        let labels = message.messages(number).filter_map(|item| item.bytes(label).map(text));
        Value::List(labels.collect())
    };
    let mut record = Record::default();
    for (&number, fields) in &message.0 {
        let first = match fields[0] {
            RawField::Number(0) | RawField::Bytes([]) => continue,
            RawField::Number(_) => None,
            RawField::Bytes(bytes) => Some(text(bytes)),
        };
        let time = || message.message(number).and_then(|time| time.number(1)).map(timestamp);
        let map = || {
            let pairs = message.messages(number).filter_map(|pair| Some((pair.bytes(1)?, pair.bytes(2)?)));
            pairs.fold(Record::default(), |map, (key, value)| {
                map.with(&String::from_utf8_lossy(key), text(value))
            })
        };
        let owner = |owner: RawMessage| {
            let record = Record::default().with_some("kind", owner.bytes(1).map(text));
            record.with_some("name", owner.bytes(3).map(text)).into()
        };
        record = match number {
            1 => record.with_some("name", first),
            2 => record.with_some("generateName", first),
            3 => record.with_some("namespace", first),
            5 => record.with_some("uid", first),
            7 => record.with_some("generation", message.number(7)),
            8 => record.with_some("creationTimestamp", time()),
            9 => record.with_some("deletionTimestamp", time()),
            11 => record.with("labels", map()),
            12 => record.with("annotations", map()),
            13 => record.with("ownerReferences", Value::List(message.messages(13).map(owner).collect())),
            14 => record.with("finalizers", Value::List(fields.iter().map(|field| field.guess(0)).collect())),
            // `managedFields` is often most of an object and of little use here, so only the managers' names
            // are kept.
            17 => record.with("managedBy", texts(17, 1)),
            _ => record.with(&number.to_string(), guess_all(fields, 0)),
        };
    }
    record
}

impl<'a> RawMessage<'a> {
    fn parse(mut bytes: &'a [u8]) -> Option<RawMessage<'a>> {
        let mut fields = BTreeMap::<_, Vec<_>>::new();
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok()?;
            let field = match (wire_type, decode_varint(&mut bytes).ok()?) {
                (WireType::Varint, value) => RawField::Number(value),
                (WireType::LengthDelimited, len) => RawField::Bytes(bytes.split_off(..len.try_into().ok()?)?),
                // The built-in kinds have no floats or fixed-width numbers.
                _ => return None,
            };
            fields.entry(number).or_default().push(field);
        }
        Some(RawMessage(fields))
    }

    fn number(&self, number: u32) -> Option<u64> {
        if let RawField::Number(value) = self.0.get(&number)?[0] { Some(value) } else { None }
    }

    fn bytes(&self, number: u32) -> Option<&'a [u8]> {
        if let RawField::Bytes(bytes) = self.0.get(&number)?[0] { Some(bytes) } else { None }
    }

    fn message(&self, number: u32) -> Option<RawMessage<'a>> {
        RawMessage::parse(self.bytes(number)?)
    }

    fn messages(&self, number: u32) -> impl Iterator<Item = RawMessage<'a>> {
        self.0.get(&number).into_iter().flatten().filter_map(|field| match field {
            RawField::Bytes(bytes) => RawMessage::parse(bytes),
            RawField::Number(_) => None,
        })
    }

    fn by_number(&self, depth: usize) -> Record {
        let set = self.0.iter().filter(|(_, fields)| !matches!(fields[..], [RawField::Bytes([])]));
        set.fold(Record::default(), |record, (number, fields)| {
            record.with(&number.to_string(), guess_all(fields, depth))
        })
    }
}

impl RawField<'_> {
    /// Shows the field as a number, a message or text. Without a schema, text and messages look alike, but a
    /// message nearly always holds a control character.
    fn guess(self, depth: usize) -> Value {
        let bytes = match self {
            RawField::Number(number) => return (number as i64).into(),
            RawField::Bytes(bytes) => bytes,
        };
        let may_be_message = depth < DEPTH_MAX && bytes.iter().any(u8::is_ascii_control);
        if may_be_message && let Some(message) = RawMessage::parse(bytes) {
            return message.by_number(depth + 1).into();
        }
        str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from)
    }
}

fn guess_all(fields: &[RawField<'_>], depth: usize) -> Value {
    match fields {
        [only] => only.guess(depth),
        _ => Value::List(fields.iter().map(|field| field.guess(depth)).collect()),
    }
}

fn text(bytes: &[u8]) -> Value {
    Value::Text(String::from_utf8_lossy(bytes).into_owned())
}

/// Converts a JSON value. The recursion is bounded by the JSON parser's limit on depth.
fn json(value: Json) -> Value {
    match value {
        Json::Null => Value::Null,
        Json::Bool(truth) => truth.into(),
        Json::Number(number) => {
            number.as_i128().map_or_else(|| Value::Word(number.to_string()), Value::Number)
        }
        Json::String(text) => text.into(),
        Json::Array(items) => Value::List(items.into_iter().map(json).collect()),
        Json::Object(fields) => fields
            .into_iter()
            .fold(Record::default(), |record, (name, value)| record.with(&name, json(value)))
            .into(),
    }
}

/// RFC 3339, or the bare number if that would not have four digits for the year.
fn timestamp(unix_secs: u64) -> Value {
    let secs = unix_secs as i64;
    let time = jiff::Timestamp::from_second(secs).ok().filter(|_| secs >= 0);
    time.map_or(secs.into(), |time| Value::Word(time.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(value: &[u8]) -> Option<String> {
        describe(value).map(|record| record.to_string())
    }

    #[test]
    fn an_encrypted_value_is_named_as_such() {
        let expected = r#"encrypted_by="aescbc" key_name="key1" bytes=3"#;
        assert_eq!(shown(b"k8s:enc:aescbc:v1:key1:\xff:\0").unwrap(), expected);
    }

    #[test]
    fn a_custom_resource_cannot_drive_the_terminal_by_a_field_name() {
        let value = br#"{"apiVersion":"x/v1","kind":"K","metadata":{"name":"n"},"spec":{"\u001b[2J":1}}"#;
        let expected = r#"kind="K" apiVersion="x/v1" metadata={name="n"} fields={spec={"\x1b[2J"=1}}"#;
        assert_eq!(shown(value).unwrap(), expected);
    }

    #[test]
    fn other_values_are_left_alone() {
        for value in [&b"k8s\0\x0a\x7f"[..], b"k8s:enc:cut", b"{\"kind\":\"K\"}", b"plain", b""] {
            assert_eq!(shown(value), None);
        }
    }

    #[test]
    fn times_know_leap_years() {
        let times = [951_868_799, 4_107_542_400, u64::MAX].map(|secs| timestamp(secs).to_string());
        assert_eq!(times, ["2000-02-29T23:59:59Z", "2100-03-01T00:00:00Z", "-1"]);
    }
}
