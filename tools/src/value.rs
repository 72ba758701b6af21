//! A tree of values that prints as JSON or as text. Any of etcd's protobuf messages can be turned into such a
//! tree by reflection, so the commands need no printing code for each message.

use std::fmt;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind, Value as Reflected};
use retcd_formats::FormatError;
use retcd_formats::authpb::UserAddOptions;
use serde::{Serialize, Serializer};

use crate::quote::Quoted;

const SECRET_FIELDS: [&str; 4] = ["password", "hashedPassword", "simple_token", "token"];
/// Fields that are strings in etcd. retcd declares them as bytes, since etcd never checked that they are
/// UTF-8.
const TEXT_FIELDS: [&str; 6] = ["client_urls", "name", "role", "roles", "user", "username"];
const ID_FIELDS: [&str; 12] = [
    "ID",
    "id",
    "cluster_id",
    "lease",
    "learners",
    "learners_next",
    "memberID",
    "member_id",
    "node_id",
    "vote",
    "voters",
    "voters_outgoing",
];

static MESSAGES: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(retcd_formats::DESCRIPTORS).expect("made by the build"));

#[derive(Clone)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Number(i128),
    /// A word of our own, which needs no quotes.
    Word(String),
    Text(String),
    /// Bytes, which are base64 in JSON and quoted in text.
    Bytes(Bytes),
    List(Vec<Value>),
    Record(Record),
}

/// Named values, in order.
#[derive(Clone, Default)]
pub(crate) struct Record(Vec<(String, Value)>);

/// How a protobuf message is turned into a [`Record`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    /// As Go's `encoding/json` shows etcd's messages.
    Go,
    /// Enums by name, ids in hex, and secrets masked.
    Inspection,
}

impl Record {
    /// The fields that are set in an encoded message, whose type has the full name `message`.
    pub fn decode(message: &'static str, encoded: &[u8], style: Style) -> Result<Record, FormatError> {
        let descriptor = MESSAGES.get_message_by_name(message).expect("the name of a message");
        let decoded = DynamicMessage::decode(descriptor, encoded);
        Ok(Record::reflect(&decoded.map_err(|cause| FormatError::new(message, cause))?, style))
    }

    pub fn of(message: &'static str, value: &impl prost::Message, style: Style) -> Record {
        Record::decode(message, &value.encode_to_vec(), style).expect("a message of that type")
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Record {
        self.0.push((name.into(), value.into()));
        self
    }

    /// Adds the field only if there is a value.
    pub fn with_some(self, name: &str, value: Option<impl Into<Value>>) -> Record {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    /// Appends the fields of another record.
    pub fn and(mut self, more: Record) -> Record {
        self.0.extend(more.0);
        self
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("all keys are strings")
    }

    fn reflect(message: &DynamicMessage, style: Style) -> Record {
        let fields = message
            .fields()
            .map(|(field, value)| (field.name().into(), Value::reflect(&field, value, style)));
        Record(fields.collect())
    }
}

fn is_declared_as_text(field: &FieldDescriptor) -> bool {
    // The names of stored users and roles are bytes in etcd too.
    TEXT_FIELDS.contains(&field.name())
        && !["authpb.User.name", "authpb.Role.name"].contains(&field.full_name())
}

impl Value {
    pub fn masked() -> Value {
        Value::Word("<masked>".into())
    }

    /// An id in hex, as in etcd's logs. As a string it is also safe from JSON readers that round large
    /// numbers.
    pub fn id(id: u64) -> Value {
        Value::Word(format!("{id:x}"))
    }

    fn reflect(field: &FieldDescriptor, value: &Reflected, style: Style) -> Value {
        let is_among = |names: &[&str]| style == Style::Inspection && names.contains(&field.name());
        match (value, field.kind()) {
            _ if is_among(&SECRET_FIELDS) => Value::masked(),
            (Reflected::U64(id), _) if is_among(&ID_FIELDS) => Value::id(*id),
            (Reflected::I64(id), _) if is_among(&ID_FIELDS) => Value::id(*id as u64),
            (Reflected::EnumNumber(number), Kind::Enum(names)) if style == Style::Inspection => {
                names.get_value(*number).map_or((*number).into(), |known| Value::Word(known.name().into()))
            }
            (Reflected::EnumNumber(number) | Reflected::I32(number), _) => (*number).into(),
            (Reflected::U32(number), _) => (*number).into(),
            (Reflected::I64(number), _) => (*number).into(),
            (Reflected::U64(number), _) => (*number).into(),
            (Reflected::Bool(truth), _) => (*truth).into(),
            (Reflected::String(text), _) => Value::Text(text.clone()),
            (Reflected::Bytes(bytes), _) if is_declared_as_text(field) => {
                Value::Text(String::from_utf8_lossy(bytes).into_owned())
            }
            (Reflected::Bytes(bytes), _) if field.name() == "options" => {
                Record::of("authpb.UserAddOptions", &UserAddOptions::from_logged(Some(bytes)), style).into()
            }
            (Reflected::Bytes(bytes), _) => Value::Bytes(bytes.clone()),
            (Reflected::Message(message), _) => Record::reflect(message, style).into(),
            (Reflected::List(items), _) => {
                Value::List(items.iter().map(|item| Value::reflect(field, item, style)).collect())
            }
            (Reflected::F32(_) | Reflected::F64(_) | Reflected::Map(_), _) => {
                unreachable!("etcd's messages have no floats or maps")
            }
        }
    }
}

macro_rules! conversions {
    ($($($type:ty),* => $variant:ident;)*) => {$($(
        impl From<$type> for Value {
            fn from(value: $type) -> Value {
                Value::$variant(value.into())
            }
        }
    )*)*};
}
conversions! {
    bool => Bool;
    i32, u32, i64, u64 => Number;
    &str, String => Text;
    Record => Record;
}

impl From<&[u8]> for Value {
    fn from(bytes: &[u8]) -> Value {
        Value::Bytes(Bytes::copy_from_slice(bytes))
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        json.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, json: S) -> Result<S::Ok, S::Error> {
        match self {
            Value::Null => json.serialize_none(),
            Value::Bool(truth) => truth.serialize(json),
            Value::Number(number) => number.serialize(json),
            Value::Word(text) | Value::Text(text) => text.serialize(json),
            Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes).serialize(json),
            Value::List(items) => items.serialize(json),
            Value::Record(record) => record.serialize(json),
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        spaced(f, &self.0, |f, (name, value)| {
            // Some names come from the data, so a name with unusual characters is quoted.
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./".contains(&byte));
            if is_plain {
                write!(f, "{name}={value}")
            } else {
                write!(f, "{}={value}", Quoted(name.as_bytes()))
            }
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Null => f.write_str("null"),
            Value::Bool(truth) => truth.fmt(f),
            Value::Number(number) => number.fmt(f),
            Value::Word(word) => word.fmt(f),
            Value::Text(text) => Quoted(text.as_bytes()).fmt(f),
            Value::Bytes(bytes) => Quoted(bytes).fmt(f),
            Value::List(items) => {
                write!(f, "[{}]", fmt::from_fn(|f| spaced(f, items, |f, item| item.fmt(f))))
            }
            Value::Record(record) => write!(f, "{{{record}}}"),
        }
    }
}

/// Writes the items with a space between each two.
fn spaced<T>(
    f: &mut fmt::Formatter<'_>,
    items: &[T],
    write: impl Fn(&mut fmt::Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    for (position, item) in items.iter().enumerate() {
        if position > 0 {
            f.write_str(" ")?;
        }
        write(f, item)?;
    }
    Ok(())
}
