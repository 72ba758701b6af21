//! Looks up flags by name, whether current or retired. It also defines [`GivenValue`], the form in which
//! every source hands over its values.

use crate::kind::Syntax;
use crate::retired::{self, RetiredFlag};
use crate::table::{SETTINGS, Setting};

/// A flag that retcd recognises: a row of the table, or a name that etcd has dropped or renamed.
#[derive(Clone, Copy)]
pub(crate) enum KnownFlag {
    Current(&'static Setting),
    Retired(&'static str, RetiredFlag),
}

/// One value as the user wrote it.
#[derive(Clone)]
pub(crate) struct GivenValue {
    pub target: KnownFlag,
    pub text: String,
    /// The items of a list in a file. Unlike those in `text`, they may be empty or hold commas.
    pub items: Vec<String>,
    pub source: ValueSource,
    /// Where the user wrote it, for messages: `--name`, `ETCD_NAME` or `name in etcd.yaml`.
    pub place: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ValueSource {
    Flag,
    Variable,
    Key,
}

impl GivenValue {
    pub fn syntax(&self) -> Syntax {
        if self.source == ValueSource::Key { Syntax::Yaml } else { Syntax::Go }
    }

    /// etcd exits on a flag that it no longer knows, but ignores such a variable or key.
    pub fn is_ignored_by_newest_etcd(&self) -> bool {
        match (self.source, self.target.name().as_str()) {
            (ValueSource::Flag, _) => false,
            (ValueSource::Key, "discovery-fallback") | (_, "discovery" | "discovery-proxy") => true,
            _ => self.target.is_retired(),
        }
    }
}

impl KnownFlag {
    pub fn all() -> impl Iterator<Item = KnownFlag> {
        let retired = retired::all().map(|(name, handling)| KnownFlag::Retired(name, handling));
        SETTINGS.iter().map(KnownFlag::Current).chain(retired)
    }

    pub fn named(name: &str) -> Option<KnownFlag> {
        KnownFlag::all().find(|target| target.name() == name)
    }

    pub fn name(self) -> String {
        match self {
            KnownFlag::Current(setting) => setting.name(),
            KnownFlag::Retired(name, _) => name.into(),
        }
    }

    /// The name of the flag's environment variable.
    pub fn variable(self) -> String {
        let prefix = if self.is_own() { "RETCD" } else { "ETCD" };
        format!("{prefix}_{}", self.name().replace('-', "_").to_ascii_uppercase())
    }

    /// Whether only retcd has this flag.
    pub fn is_own(self) -> bool {
        matches!(self, KnownFlag::Current(setting) if setting.is_own())
    }

    pub fn is_retired(self) -> bool {
        matches!(self, KnownFlag::Retired(..))
    }

    /// Whether `""` in a file is a value. Any other setting keeps its default then.
    pub fn takes_empty_text(self) -> bool {
        matches!(self, KnownFlag::Current(setting) if setting.placeholder == "TEXT")
    }

    pub fn is_switch(self) -> bool {
        match self {
            KnownFlag::Current(setting) => setting.placeholder.is_empty(),
            KnownFlag::Retired(_, RetiredFlag::Renamed(new)) => {
                KnownFlag::named(new).is_some_and(KnownFlag::is_switch)
            }
            KnownFlag::Retired(_, RetiredFlag::Gate(_) | RetiredFlag::Debug) => true,
            KnownFlag::Retired(_, RetiredFlag::V2Api { is_switch } | RetiredFlag::Ignored { is_switch }) => {
                is_switch
            }
            KnownFlag::Retired(_, RetiredFlag::V2Proxy) => false,
        }
    }
}

pub(crate) fn current() -> impl Iterator<Item = KnownFlag> {
    SETTINGS.iter().map(KnownFlag::Current)
}
