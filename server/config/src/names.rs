//! What a name refers to, and what a misspelt one may have meant.

use crate::kind::Syntax;
use crate::retired::{self, Fate};
use crate::table::{SETTINGS, Setting};

#[derive(Clone, Copy)]
pub(crate) enum Target {
    Current(&'static Setting),
    Retired(&'static str, Fate),
}

/// One value as the user wrote it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub target: Target,
    pub text: String,
    /// The items of a list in a file. Unlike those in `text`, they may be empty or hold commas.
    pub items: Vec<String>,
    pub source: Source,
    /// Where to find it: `--name`, `ETCD_NAME` or `name in etcd.yaml`.
    pub place: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Flag,
    Variable,
    Key,
}

impl Entry {
    pub fn syntax(&self) -> Syntax {
        if self.source == Source::Key { Syntax::Yaml } else { Syntax::Go }
    }

    /// etcd exits on a flag that it no longer knows, but passes over such a variable or key.
    pub fn is_ignored_by_newest_etcd(&self) -> bool {
        match (self.source, self.target.name().as_str()) {
            (Source::Flag, _) => false,
            (Source::Key, "discovery-fallback") | (_, "discovery" | "discovery-proxy") => true,
            _ => self.target.is_retired(),
        }
    }
}

impl Target {
    pub fn all() -> impl Iterator<Item = Target> {
        let retired = retired::all().map(|(name, fate)| Target::Retired(name, fate));
        SETTINGS.iter().map(Target::Current).chain(retired)
    }

    pub fn named(name: &str) -> Option<Target> {
        Target::all().find(|target| target.name() == name)
    }

    pub fn name(self) -> String {
        match self {
            Target::Current(setting) => setting.name(),
            Target::Retired(name, _) => name.into(),
        }
    }

    pub fn variable(self) -> String {
        let prefix = if self.is_own() { "RETCD" } else { "ETCD" };
        format!("{prefix}_{}", self.name().replace('-', "_").to_ascii_uppercase())
    }

    pub fn is_own(self) -> bool {
        matches!(self, Target::Current(setting) if setting.is_own())
    }

    pub fn is_retired(self) -> bool {
        matches!(self, Target::Retired(..))
    }

    /// Whether `""` in a file is a value. Any other setting keeps its default then.
    pub fn takes_empty_text(self) -> bool {
        matches!(self, Target::Current(setting) if setting.placeholder == "TEXT")
    }

    pub fn is_switch(self) -> bool {
        match self {
            Target::Current(setting) => setting.placeholder.is_empty(),
            Target::Retired(_, Fate::Renamed(new)) => Target::named(new).is_some_and(Target::is_switch),
            Target::Retired(_, Fate::Gate(_) | Fate::Debug) => true,
            Target::Retired(_, Fate::V2Api { is_switch } | Fate::Ignored { is_switch }) => is_switch,
            Target::Retired(_, Fate::V2Proxy) => false,
        }
    }
}

pub(crate) fn current() -> impl Iterator<Item = Target> {
    SETTINGS.iter().map(Target::Current)
}

/// The end of a message about an unknown name: its nearest neighbour, or nothing if none is near.
pub(crate) fn did_you_mean(unknown: &str, known: impl IntoIterator<Item = String>) -> String {
    let letters = |name: &str| -> String {
        name.chars().filter(char::is_ascii_alphanumeric).take(100).collect::<String>().to_ascii_lowercase()
    };
    let unknown = letters(unknown);
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&unknown, &letters(name));
    let nearest = known.into_iter().map(|name| (likeness(&name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, name)) if likeness > 0.6 => format!("; did you mean {name}?"),
        _ => String::new(),
    }
}
