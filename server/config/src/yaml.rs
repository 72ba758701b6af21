//! YAML as a tree of texts. A scalar stays as typed, since only its setting knows what `010` means.

use std::collections::HashMap;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

const DEPTH_MAX: usize = 16;
/// Aliases can multiply a small file many times over.
const EXPANDED_BYTES_MAX: usize = 8 << 20;

#[derive(Clone)]
pub(crate) enum Node {
    Null,
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

/// The first document.
pub(crate) fn parse(text: &str) -> Result<Node, String> {
    let parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut reader = Reader { parser, anchors: HashMap::new(), expanded_bytes: 0 };
    Ok(reader.node(0)?.unwrap_or(Node::Null))
}

struct Reader<'a> {
    parser: Parser<std::str::Chars<'a>>,
    /// Each anchored node, with its expanded size.
    anchors: HashMap<usize, (Node, usize)>,
    expanded_bytes: usize,
}

impl Reader<'_> {
    /// `None` at the end of the enclosing list, map or file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, String> {
        let (event, mark) = self.parser.next_token().map_err(|cause| cause.to_string())?;
        if depth > DEPTH_MAX || self.expanded_bytes > EXPANDED_BYTES_MAX {
            return Err(format!(
                "line {}: nested too deeply, or too large once aliases are expanded",
                mark.line()
            ));
        }
        let bytes_before = self.expanded_bytes;
        self.expanded_bytes += size_of::<Node>();
        let (node, anchor) = match event {
            Event::StreamStart | Event::DocumentStart => return self.node(depth),
            Event::Scalar(text, style, anchor, _) => {
                self.expanded_bytes += text.len();
                let is_null =
                    style == TScalarStyle::Plain && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (if is_null { Node::Null } else { Node::Scalar(text) }, anchor)
            }
            Event::Alias(anchor) => {
                let known = self.anchors.get(&anchor);
                let (node, bytes) = known.ok_or_else(|| format!("line {}: alias to itself", mark.line()))?;
                self.expanded_bytes += bytes;
                return Ok(Some(node.clone()));
            }
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1, mark.line())?, anchor),
            _ => return Ok(None),
        };
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.expanded_bytes - bytes_before));
        }
        Ok(Some(node))
    }

    fn list(&mut self, depth: usize) -> Result<Node, String> {
        std::iter::from_fn(|| self.node(depth).transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    /// Merged pairs come first, so that the map's own override them.
    fn map(&mut self, depth: usize, line: usize) -> Result<Node, String> {
        let (mut merged, mut own) = (Vec::new(), Vec::new());
        while let Some(key) = self.node(depth)? {
            let Node::Scalar(key) = key else {
                return Err(format!("the map at line {line} has a key that is not a name"));
            };
            match (key.as_str(), self.node(depth)?.unwrap_or(Node::Null)) {
                ("<<", Node::Map(pairs)) => merged.extend(pairs),
                (_, value) => own.push((key, value)),
            }
        }
        merged.append(&mut own);
        Ok(Node::Map(merged))
    }
}
