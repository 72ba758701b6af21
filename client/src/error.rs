//! The client's error type, and its conversions from and to a gRPC status. An error tells whether a failed
//! write may still have been applied.

use std::error::Error as _;

use retcd_formats::Refusal;
use tonic::{Code, Status};

use crate::pb::WatchResponse;

/// The outcome of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument cannot be used. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    /// No member could be reached in time, or none would take the call, for the reason given. Nothing was
    /// changed.
    #[error("{0}")]
    Unreachable(String),
    /// The request was sent, and no answer came in time.
    #[error("the member did not answer in time; a write may still take effect")]
    TimedOut,
    /// The request was sent, and then the connection broke.
    #[error("lost the connection ({0}); a write may still take effect")]
    Disconnected(String),
    /// One of etcd's own errors.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The member ended a watch with this answer. If its history is gone, `compact_revision` is set.
    #[error("the watch was canceled: {}", self.refusal().map_or(.0.cancel_reason.clone(), |known| known.to_string()))]
    WatchCanceled(Box<WatchResponse>),
    /// The lease was revoked, or could not be renewed within its time to live.
    #[error("the lease has expired or was revoked")]
    LeaseExpired,
    /// Somebody deleted the key that stood for a lock, a candidacy or a place at a barrier.
    #[error("the key that held this claim was deleted")]
    ClaimLost,
    /// Any other gRPC status.
    #[error("rpc error: code = {:?} desc = {}", .0.code(), .0.message())]
    Rpc(Status),
}

impl Error {
    /// Which of etcd's errors this is, whether it ended a call or a watch.
    pub fn refusal(&self) -> Option<Refusal> {
        match self {
            Error::Refused(refusal) => Some(*refusal),
            Error::WatchCanceled(last) if last.compact_revision != 0 => Some(Refusal::Compacted),
            // Some reasons are a whole gRPC status, as Go prints it.
            Error::WatchCanceled(last) => {
                last.cancel_reason.rsplit("desc = ").next().and_then(Refusal::from_text)
            }
            _ => None,
        }
    }

    /// Whether a write that failed with this error may have been applied, or may yet be.
    pub fn is_indefinite(&self) -> bool {
        match self {
            Error::TimedOut | Error::Disconnected(_) | Error::Rpc(_) => true,
            // etcd applies the write that goes over the quota, and then refuses it.
            Error::Refused(refusal) => *refusal == Refusal::NoSpace || self.is_transient(),
            _ => false,
        }
    }

    /// Whether the call might succeed at another member, or later.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Error::Unreachable(_) | Error::TimedOut | Error::Disconnected(_) => true,
            Error::Refused(refusal) => refusal.code() == retcd_formats::GrpcCode::Unavailable,
            // A stopping member cancels its streams.
            Error::Rpc(status) => matches!(status.code(), Code::Unavailable | Code::Cancelled),
            _ => false,
        }
    }

    /// Whether the call was refused because of its auth token, so that a new login may help.
    pub(crate) fn blames_token(&self) -> bool {
        self.refusal().is_some_and(Refusal::blames_token)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Error {
        // A status that came over the wire has no source. One with a source was made in this process, either
        // from an `Error` of the transport or from a broken connection.
        match (status.source(), Refusal::from_text(status.message())) {
            (Some(source), _) => match source.downcast_ref::<Error>() {
                Some(own) => own.clone(),
                None => Error::Disconnected(root_cause(source)),
            },
            (None, Some(refusal)) => Error::Refused(refusal),
            (None, None) => Error::Rpc(status),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        let code = match &error {
            Error::Rpc(status) => return status.clone(),
            Error::Refused(refusal) => (refusal.code() as i32).into(),
            Error::Invalid(_) => Code::InvalidArgument,
            Error::Unreachable(_) | Error::Disconnected(_) => Code::Unavailable,
            Error::TimedOut => Code::DeadlineExceeded,
            Error::WatchCanceled(_) | Error::LeaseExpired | Error::ClaimLost => Code::Aborted,
        };
        let mut status = Status::new(code, error.to_string());
        status.set_source(std::sync::Arc::new(error));
        status
    }
}

pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
