//! Parses YAML into a tree of strings. A scalar keeps the text that was typed, since only its setting knows
//! whether `1.10` is a number.
//!
//! The library gives a scalar's text only to a caller that asks for text, and cannot say beforehand
//! whether a scalar comes next. So the document is read twice: for its shape, and then for its texts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, IgnoredAny, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

/// The limit on a document's size once its aliases are expanded, which can multiply a small file many times
/// over.
const EXPANDED_BYTES_MAX: usize = 8 << 20;

pub(crate) enum YamlNode {
    Null,
    Scalar(String),
    List(Vec<YamlNode>),
    Map(BTreeMap<String, YamlNode>),
}

/// Reads the first document. The text is UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn parse(bytes: &[u8]) -> Result<YamlNode, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err("not UTF-8 text; save it in that encoding".into());
    }
    let first_document = || yaml_serde::Deserializer::from_str(&text).next().ok_or("it holds no document");
    let reader = ShapeReader { expanded_bytes: &Cell::new(0) };
    let shape = reader.deserialize(first_document()?).map_err(|cause| explain(&cause, &text))?;
    shape.deserialize(first_document()?).map_err(|cause| cause.to_string())
}

/// Adds a hint to a syntax error. Text pasted from a web page can contain characters that an editor hides and
/// the library's message does not name.
fn explain(cause: &yaml_serde::Error, text: &str) -> String {
    for (line, number) in text.lines().zip(1..) {
        let fault = match line.trim_start_matches(' ') {
            line if line.starts_with('#') || line.trim().is_empty() => continue,
            line if line.starts_with('\t') => "is indented with a tab; use spaces",
            line if line.contains('\u{a0}') => "has a no-break space; type a plain one",
            line if line.starts_with("```") => "is a Markdown fence; remove it",
            _ => continue,
        };
        return format!("{cause}. Line {number} {fault}");
    }
    cause.to_string()
}

/// The structure of a node, without its texts.
enum YamlShape {
    Null,
    Scalar,
    List(Vec<YamlShape>),
    /// The shapes of its values, in order.
    Map(Vec<YamlShape>),
}

/// The first pass, which finds the shape and enforces the size limit.
#[derive(Clone, Copy)]
struct ShapeReader<'a> {
    expanded_bytes: &'a Cell<usize>,
}

impl ShapeReader<'_> {
    fn count<E: Error>(self, bytes: usize) -> Result<(), E> {
        self.expanded_bytes.set(self.expanded_bytes.get() + bytes);
        if self.expanded_bytes.get() > EXPANDED_BYTES_MAX {
            return Err(E::custom("too large once aliases are expanded"));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for ShapeReader<'_> {
    type Value = YamlShape;

    fn deserialize<D: Deserializer<'de>>(self, node: D) -> Result<YamlShape, D::Error> {
        self.count(size_of::<YamlNode>())?;
        node.deserialize_any(self)
    }
}

macro_rules! visit_as_scalar {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E>(self, _: $type) -> Result<YamlShape, E> {
            Ok(YamlShape::Scalar)
        }
    )*};
}

impl<'de> Visitor<'de> for ShapeReader<'_> {
    type Value = YamlShape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value, a list or a map")
    }

    visit_as_scalar!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64)
    );

    fn visit_str<E: Error>(self, text: &str) -> Result<YamlShape, E> {
        self.count(text.len())?;
        Ok(YamlShape::Scalar)
    }

    fn visit_unit<E>(self) -> Result<YamlShape, E> {
        Ok(YamlShape::Null)
    }

    /// This is how an empty file arrives.
    fn visit_none<E>(self) -> Result<YamlShape, E> {
        Ok(YamlShape::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<YamlShape, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self)? {
            items.push(item);
        }
        Ok(YamlShape::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<YamlShape, A::Error> {
        let mut values = Vec::new();
        while let Some((_key, value)) = map.next_entry_seed(self, self)? {
            values.push(value);
        }
        Ok(YamlShape::Map(values))
    }

    /// This is how a node with a tag such as `!secret` arrives. etcd passes over the tag.
    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<YamlShape, A::Error> {
        let (IgnoredAny, node) = tagged.variant()?;
        node.newtype_variant_seed(self)
    }
}

/// The second pass, which uses the shape to ask for each scalar as text.
impl<'de> DeserializeSeed<'de> for YamlShape {
    type Value = YamlNode;

    fn deserialize<D: Deserializer<'de>>(self, node: D) -> Result<YamlNode, D::Error> {
        match self {
            YamlShape::Null => IgnoredAny::deserialize(node).map(|_| YamlNode::Null),
            YamlShape::Scalar => String::deserialize(node).map(YamlNode::Scalar),
            YamlShape::List(items) => node.deserialize_seq(ChildShapes(items)),
            YamlShape::Map(values) => node.deserialize_map(ChildShapes(values)),
        }
    }
}

struct ChildShapes(Vec<YamlShape>);

impl<'de> Visitor<'de> for ChildShapes {
    type Value = YamlNode;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<YamlNode, A::Error> {
        let mut items = Vec::new();
        for shape in self.0 {
            items.extend(list.next_element_seed(shape)?);
        }
        Ok(YamlNode::List(items))
    }

    /// As in etcd, a key replaces an earlier one of its name whole, even if `<<` merged it in.
    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<YamlNode, A::Error> {
        let mut pairs = BTreeMap::new();
        for shape in self.0 {
            let key: String = map.next_key()?.expect("the first reading found this key");
            let value = map.next_value_seed(shape)?;
            if key == "<<" && matches!(value, YamlNode::Map(_) | YamlNode::List(_)) {
                merge(&mut pairs, value).map_err(A::Error::custom)?;
            } else {
                pairs.insert(key, value);
            }
        }
        Ok(YamlNode::Map(pairs))
    }
}

/// Applies the merge key `<<`. If it lists several maps, the earlier ones take precedence.
fn merge(pairs: &mut BTreeMap<String, YamlNode>, merged: YamlNode) -> Result<(), &'static str> {
    match merged {
        YamlNode::Map(merged) => pairs.extend(merged),
        YamlNode::List(maps) => {
            for map in maps.into_iter().rev() {
                merge(pairs, map)?;
            }
        }
        YamlNode::Null | YamlNode::Scalar(_) => return Err("the value of << must be a map"),
    }
    Ok(())
}
