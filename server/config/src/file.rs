//! Reads the YAML configuration file, and turns each key into the name of a flag and the text that the flag
//! would have. An unknown key causes a warning. Nested keys are written here with dots between their levels.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;

use crate::Error;
use crate::keys::{self, CLIENT_ALLOWED_CN, NESTED};
use crate::names::{self, GivenValue, KnownFlag, ValueSource};
use crate::text::{did_you_mean, items};
use crate::yaml::{self, YamlNode};

const FILE_BYTES_MAX: u64 = 1 << 20;
/// These say where a member's data is, and which ids it gets.
const IDENTIFYING_KEYS: [&str; 4] = ["name", "data-dir", "wal-dir", "initial-cluster-token"];

#[derive(Default)]
pub(crate) struct FileValues {
    pub entries: Vec<GivenValue>,
    /// Top-level keys that etcd reads only when they are nested, each with the nested key that it should be.
    pub misplaced: Vec<(GivenValue, &'static str)>,
    pub client_allowed_cns: Vec<String>,
}

pub(crate) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<FileValues, Error> {
    let mut reader = FileReader { path, contents: FileValues::default(), warnings };
    reader
        .file()
        .map_err(|cause| Error::Invalid(format!("configuration file {}: {cause}", path.display())))?;
    Ok(reader.contents)
}

struct FileReader<'a> {
    path: &'a Path,
    contents: FileValues,
    warnings: &'a mut Vec<String>,
}

impl FileReader<'_> {
    fn file(&mut self) -> Result<(), String> {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(self.path).map_err(|cause| cause.to_string())?;
        file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes).map_err(|cause| cause.to_string())?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err("larger than 1 MiB; is it the right file?".into());
        }
        match yaml::parse(&bytes)? {
            YamlNode::Null => Ok(()),
            YamlNode::Map(pairs) => self.map("", &pairs),
            _ => Err("expected lines of the form `key: value`".into()),
        }
    }

    fn map(&mut self, prefix: &str, pairs: &BTreeMap<String, YamlNode>) -> Result<(), String> {
        for (name, node) in pairs {
            // Go matches keys without regard to case.
            let key = format!("{prefix}{}", name.to_ascii_lowercase());
            match node {
                // This reader joins levels with dots, but to etcd a key with a dot in it is unknown.
                _ if name.contains('.') => self.warn_of_unknown(&key),
                _ if !keys::is_section(&key) => self.value(&key, node)?,
                YamlNode::Map(pairs) => self.map(&format!("{key}."), pairs)?,
                YamlNode::Null => {}
                _ => return Err(format!("{key} must hold indented `key: value` lines")),
            }
        }
        Ok(())
    }

    /// Records the value of one key that is not a section.
    fn value(&mut self, key: &str, node: &YamlNode) -> Result<(), String> {
        if key == CLIENT_ALLOWED_CN {
            self.contents.client_allowed_cns = match node {
                YamlNode::List(_) => whole_items(node),
                _ => items(&flatten(key, node)?).map(String::from).collect(),
            };
            return Ok(());
        }
        let target =
            KnownFlag::named(keys::flag_of(key)).filter(|_| !matches!(key, "version" | "config-file"));
        let Some(target) = target else {
            self.warn_of_unknown(key);
            return Ok(());
        };
        let place = format!("{key} in {}", self.path.display());
        let proper_place = keys::proper_place(key);
        let mut entry = GivenValue {
            target,
            text: String::new(),
            items: whole_items(node),
            source: ValueSource::Key,
            place,
        };
        entry.text = match flatten(key, node) {
            Ok(text) => text,
            // etcd 3.7 does not read these keys, so what they hold cannot stop it.
            Err(cause) if proper_place.is_some() || entry.is_ignored_by_newest_etcd() => {
                self.warnings.push(format!("{} is ignored: {cause}", entry.place));
                return Ok(());
            }
            Err(cause) => return Err(cause),
        };
        let is_empty = entry.text.is_empty() && entry.items.is_empty();
        if matches!(node, YamlNode::Null) || (is_empty && !target.takes_empty_text()) {
            return Ok(());
        }
        match proper_place {
            Some(proper_place) => self.contents.misplaced.push((entry, proper_place)),
            None => self.contents.entries.push(entry),
        }
        Ok(())
    }

    fn warn_of_unknown(&mut self, key: &str) {
        let nested = NESTED.iter().map(|(nested, _)| nested.to_string());
        let hint = did_you_mean(key, nested.chain(names::current().map(KnownFlag::name)));
        self.warnings.push(format!("unknown key {key} in {} is ignored{hint}", self.path.display()));
    }
}

/// The distinct items of a list, unsplit and untrimmed as in etcd: `"Acme, Inc"` is one name, and an empty
/// name matches no other.
fn whole_items(node: &YamlNode) -> Vec<String> {
    let YamlNode::List(items) = node else { return Vec::new() };
    let mut seen = BTreeSet::new();
    let mut texts = Vec::new();
    for item in items {
        let text = if let YamlNode::Scalar(text) = item { text.as_str() } else { "" };
        if seen.insert(text) {
            texts.push(text.to_owned());
        }
    }
    texts
}

/// The node as it would be written after a flag.
fn flatten(key: &str, node: &YamlNode) -> Result<String, String> {
    let join = |parts: Result<Vec<String>, String>| Ok(parts?.join(","));
    match node {
        YamlNode::Null => Ok(String::new()),
        YamlNode::Scalar(text) if text.ends_with('\n') && IDENTIFYING_KEYS.contains(&key) => Err(format!(
            "{key} ends in a line break, as after `|` or `>`. etcd keeps that, and so uses another directory or \
             other ids than it seems to. Write the value on the key's own line, and rename any directory that etcd \
             has made with the line break in its name"
        )),
        YamlNode::Scalar(text) => Ok(text.trim_end_matches('\n').into()),
        YamlNode::List(items) if takes_many(key) => {
            join(items.iter().map(|item| flatten(key, item)).collect())
        }
        YamlNode::Map(pairs) if key == "log-rotation-config-json" => {
            let field =
                |(name, value): (&String, &YamlNode)| Ok(format!("{name:?}:{}", flatten(key, value)?));
            Ok(format!("{{{}}}", join(pairs.iter().map(field).collect())?))
        }
        YamlNode::Map(pairs) if matches!(key, "feature-gates" | "initial-cluster") => {
            let mut parts = Vec::new();
            for (name, value) in pairs {
                parts.extend(items(&flatten(key, value)?).map(|item| format!("{name}={item}")));
            }
            Ok(parts.join(","))
        }
        _ => Err(format!("{key} cannot hold a list or a map; put its value in quotes")),
    }
}

/// Whether the key may hold a list.
fn takes_many(key: &str) -> bool {
    match KnownFlag::named(keys::flag_of(key)) {
        Some(KnownFlag::Current(setting)) => {
            matches!(setting.placeholder, "LIST" | "URLS") || setting.placeholder.ends_with("...")
        }
        _ => true,
    }
}
