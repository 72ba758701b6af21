//! etcd's server flags, `ETCD_*` variables, YAML keys and feature gates. Internal to retcd.
//!
//! One table (`table.rs`) defines [`MemberConfig`], `--help` and the reference page. Each source (`args`,
//! `env`, `file`) only turns its input into texts with the names of flags. `load` parses those texts as the
//! table says, `resolve` fills in the settings that follow from others, and [`MemberConfig::validate`] checks
//! that they can be used together.
//!
//! ```
//! use retcd_config::{ProgramAction, parse};
//!
//! let args = ["--name", "a", "-snapshot-count=500"].map(String::from);
//! let env = [("ETCD_MAX_WALS".to_owned(), "9".to_owned())];
//! let ProgramAction::Serve(config) = parse(&args, &env)?.command else { panic!() };
//! assert_eq!((config.snapshot_count, config.max_wals), (500, 9));
//! assert_eq!(config.data_dir.to_str(), Some("a.etcd"));
//! # Ok::<(), retcd_config::Error>(())
//! ```

mod advice;
mod args;
mod default_route;
mod duration;
mod env;
mod file;
mod gates;
mod go_syntax;
mod keys;
mod kind;
mod load;
mod login;
mod manual;
mod names;
mod resolve;
mod retired;
mod rotation;
mod summary;
mod table;
mod text;
mod tls;
mod tokens;
mod url;
mod validate;
mod yaml;

pub use duration::parse_duration;
pub use gates::{Gate, GateStage, Gates};
pub use go_syntax::{
    clean_list, commands_first, in_go_syntax, parse_integer, surplus_operands, surplus_warnings,
};
pub use kind::parse_members;
pub use load::parse;
pub use login::RootLogin;
pub use manual::{help, reference_page};
pub use resolve::MEMORY_BUDGET_BYTES_MIN;
pub use retcd_tls::{TlsSettings, TlsVersion};
pub use rotation::{LogRotation, file_of};
pub use table::{MemberConfig, is_secret};
pub use tokens::{JwtSettings, TokenKind};
pub use url::Url;

#[derive(Clone, Debug)]
pub struct ParsedArgs {
    pub command: ProgramAction,
    /// Warnings to be logged once the log is open.
    pub warnings: Vec<String>,
}

/// What the arguments ask the program to do.
#[derive(Clone, Debug)]
pub enum ProgramAction {
    Serve(Box<MemberConfig>),
    Preflight(Box<MemberConfig>),
    Help,
    Version,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClusterState {
    #[default]
    New,
    Existing,
}

/// How much history automatic compaction keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoCompaction {
    Periodic(std::time::Duration),
    Revision(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The command line cannot be read.
    #[error("{0}")]
    Usage(String),
    /// The settings were read, but no member can run with them.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub fn exit_code(&self) -> u8 {
        match self {
            Error::Usage(_) => 2,
            Error::Invalid(_) => 1,
        }
    }
}
