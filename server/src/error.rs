//! The error with which a member fails to start or stops running. Its causes are private, so that they can
//! change without breaking programs that embed a member.

use std::io;

use retcd_config::Url;
use retcd_formats::LogIndex;

/// Why a member did not start, or did not go on.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<ErrorCause>);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ErrorCause {
    #[error(transparent)]
    FatalError(#[from] retcd_core::FatalError),
    #[error("cannot listen on {url}: {cause}; stop whatever uses that address, or change --{flag}")]
    Listen { url: Url, flag: &'static str, cause: io::Error },
    /// The start was refused. The text names the cause and the next step.
    #[error("{0}")]
    Refused(String),
    #[error(
        "the leader knows this member to have entry {commit}, but its log ends at {last}: the data dir is an \
         old copy, or has lost writes. Under --rejoin, the member's next start replaces it"
    )]
    MustRejoin { commit: LogIndex, last: LogIndex },
    #[error("the system refused a thread or a socket: {0}")]
    System(#[from] io::Error),
}

impl Error {
    pub(crate) fn refused(explanation: impl ToString) -> Error {
        ErrorCause::Refused(explanation.to_string()).into()
    }

    /// Whether the member ended because it is no longer part of its cluster.
    pub fn is_removal(&self) -> bool {
        matches!(*self.0, ErrorCause::FatalError(retcd_core::FatalError::Removed))
    }

    /// Whether the member ended in order to replace itself, which it does when it is started again.
    pub fn needs_rejoin(&self) -> bool {
        matches!(*self.0, ErrorCause::MustRejoin { .. })
    }

    pub(crate) fn as_fatal(&self) -> Option<&retcd_core::FatalError> {
        match &*self.0 {
            ErrorCause::FatalError(fatal) => Some(fatal),
            _ => None,
        }
    }
}

macro_rules! from_causes {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Error {
                Error(Box::new(cause.into()))
            }
        }
    )*};
}
from_causes!(ErrorCause, retcd_core::FatalError, io::Error);
