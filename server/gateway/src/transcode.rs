//! Translates a JSON request into its protobuf encoding.
//!
//! prost-reflect's own reader is stricter than etcd's, which passes over unknown fields and unknown
//! enum names, and takes `1e3` or `"1.0"` for an integer.

use std::fmt;

use prost::encoding::{WireType, encode_key, encode_varint};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use retcd_net::PREFIX_BYTES;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::scalars;
use crate::status::GrpcStatus;

/// The limit on nesting, which is as deep as the protobuf decoder will go.
const DEPTH_MAX: usize = 100;
const QUOTED_CHARS_MAX: usize = 100;

/// The members of an object in their order, repeated names included.
struct JsonMembers<'a>(Vec<(String, &'a RawValue)>);

/// Encodes a JSON object as a gRPC message of this kind, with its prefix.
pub fn frame(kind: &MessageDescriptor, json: &[u8]) -> Result<Vec<u8>, GrpcStatus> {
    let mut frame = vec![0; PREFIX_BYTES];
    let members: JsonMembers<'_> = serde_json::from_slice(json)
        .map_err(|cause| GrpcStatus::invalid(format!("the request is not JSON: {cause}")))?;
    message(kind, members, 0, &mut frame).map_err(GrpcStatus::invalid)?;
    let len = u32::try_from(frame.len() - PREFIX_BYTES).unwrap_or(u32::MAX);
    frame[1..PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    Ok(frame)
}

fn message(
    kind: &MessageDescriptor,
    members: JsonMembers<'_>,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<(), String> {
    if depth > DEPTH_MAX {
        return Err(format!("the request is nested more than {DEPTH_MAX} deep"));
    }
    let mut seen = Vec::new();
    let mut chosen = Vec::new();
    for (name, json) in members.0 {
        let Some(field) = kind.get_field_by_name(&name).or_else(|| kind.get_field_by_json_name(&name)) else {
            continue;
        };
        if seen.contains(&field.number()) {
            return Err(format!("duplicate field {name:?}"));
        }
        seen.push(field.number());
        if json.get() == "null" {
            continue;
        }
        if let Some(oneof) = field.containing_oneof() {
            if chosen.contains(&oneof) {
                return Err(format!("error parsing {name:?}, oneof {} is already set", oneof.full_name()));
            }
            chosen.push(oneof);
        }
        if field.is_list() {
            let items: Vec<&RawValue> =
                serde_json::from_str(json.get()).map_err(|_| invalid(&field, json))?;
            for item in items {
                value(&field, item, depth, out)?;
            }
        } else {
            value(&field, json, depth, out)?;
        }
    }
    Ok(())
}

/// Encodes one value of a field. An enum name that is unknown is left out.
fn value(field: &FieldDescriptor, json: &RawValue, depth: usize, out: &mut Vec<u8>) -> Result<(), String> {
    let text = json.get();
    let invalid = || invalid(field, json);
    let string = || serde_json::from_str::<String>(text).ok();
    let integer = || scalars::integer(string().as_deref().unwrap_or(text));
    let varint = match field.kind() {
        Kind::Message(kind) => {
            let mut encoded = Vec::new();
            message(&kind, serde_json::from_str(text).map_err(|_| invalid())?, depth + 1, &mut encoded)?;
            put_delimited(field, encoded, out);
            return Ok(());
        }
        Kind::String => {
            let string = string().ok_or_else(invalid)?;
            put_delimited(field, string.into_bytes(), out);
            return Ok(());
        }
        Kind::Bytes => {
            let bytes = string().and_then(|text| scalars::bytes(&text)).ok_or_else(invalid)?;
            put_delimited(field, bytes, out);
            return Ok(());
        }
        Kind::Enum(kind) => match string().map(|name| kind.get_value_by_name(&name)) {
            Some(Some(known)) => Some(known.number() as u64),
            Some(None) => return Ok(()),
            None => integer().and_then(|number| i32::try_from(number).ok()).map(|number| number as u64),
        },
        Kind::Bool => text.parse::<bool>().ok().map(u64::from),
        Kind::Int64 => integer().and_then(|number| i64::try_from(number).ok()).map(|number| number as u64),
        Kind::Uint64 => integer().and_then(|number| u64::try_from(number).ok()),
        // No request has a field of any other kind.
        _ => None,
    };
    encode_key(field.number(), WireType::Varint, out);
    encode_varint(varint.ok_or_else(invalid)?, out);
    Ok(())
}

fn put_delimited(field: &FieldDescriptor, bytes: Vec<u8>, out: &mut Vec<u8>) {
    prost::encoding::bytes::encode(field.number(), &bytes, out);
}

fn invalid(field: &FieldDescriptor, json: &RawValue) -> String {
    let expected = match field.kind() {
        _ if field.is_list() && !json.get().starts_with('{') => "a list of its kind of values",
        Kind::Message(_) if field.is_list() => "a list of objects",
        Kind::Message(_) => "an object",
        Kind::String => "a string",
        Kind::Bytes => "a string in base64",
        Kind::Enum(_) => "a name or its number",
        Kind::Bool => "true or false",
        _ => "a 64-bit integer",
    };
    format!(
        "invalid value for field {}: {:.QUOTED_CHARS_MAX$}; it takes {expected}",
        field.name(),
        json.get()
    )
}

impl<'de> Deserialize<'de> for JsonMembers<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(JsonMembers(Vec::new()))
    }
}

impl<'de> Visitor<'de> for JsonMembers<'de> {
    type Value = JsonMembers<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deep_nesting_is_refused_before_the_stack_runs_out() {
        let nested = |depth| r#"{"success":[{"request_txn":"#.repeat(depth) + "{}" + &"}]}".repeat(depth);
        let txn = crate::routes::find("/v3/kv/txn").unwrap().input();
        assert!(frame(&txn, nested(40).as_bytes()).is_ok());
        assert!(frame(&txn, nested(5000).as_bytes()).unwrap_err().message.contains("nested"));
    }
}
