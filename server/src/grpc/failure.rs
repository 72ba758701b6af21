//! The error of a gRPC call, and its encoding as a status in the response's trailers.

use http::{HeaderMap, HeaderName, HeaderValue};
use retcd_formats::Refusal;
use retcd_mvcc::StoreFault;
use retcd_peer::Throttle;
use tonic::Code;

pub type Result<T, E = CallError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// One of etcd's own errors, which clients recognise by its text.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The call needs a part of this member's db that is damaged.
    #[error("{0}")]
    Damage(String),
    /// This member cannot serve the call, and has done nothing for it. So any call may be sent to another.
    #[error("{0}")]
    Unprocessed(String),
    #[error("{1}")]
    Other(Code, String),
}

impl CallError {
    pub fn new(code: Code, cause: impl ToString) -> CallError {
        CallError::Other(code, cause.to_string())
    }

    /// The failure of a read that has found damage.
    pub fn damage(cause: impl ToString) -> CallError {
        let cause = cause.to_string();
        log_failed_read(&cause);
        CallError::Damage(cause)
    }

    pub fn deadline_exceeded() -> CallError {
        CallError::new(Code::DeadlineExceeded, retcd_net::grpc::DEADLINE_EXCEEDED)
    }

    pub fn code(&self) -> Code {
        match self {
            CallError::Refused(refusal) => (refusal.code() as i32).into(),
            CallError::Damage(_) => Code::DataLoss,
            CallError::Unprocessed(_) => Code::Unavailable,
            CallError::Other(code, _) => *code,
        }
    }

    /// Formats the status as Go prints it. etcd gives this text as the reason for a refused watch.
    pub fn go_text(&self) -> String {
        format!("rpc error: code = {} desc = {self}", go_name(self.code()))
    }

    pub fn trailers(&self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", HeaderValue::from(self.code() as i32));
        trailers.insert("grpc-message", retcd_net::grpc::message_header(self.to_string().as_bytes()));
        trailers
    }
}

/// A read of the db has failed. Other keys may be intact, so only this call fails and the member goes
/// on.
impl From<StoreFault> for CallError {
    fn from(fault: StoreFault) -> CallError {
        if fault.is_damage() {
            return CallError::damage(fault);
        }
        // No healing follows any other fault, so it never invites a retry.
        let cause = fault.to_string();
        log_failed_read(&cause);
        CallError::Other(Code::DataLoss, cause)
    }
}

/// A client may repeat its call at any rate, so not every failure is logged.
fn log_failed_read(error: &str) {
    static FAILED_READS: Throttle = Throttle::new();
    if FAILED_READS.try_acquire() {
        tracing::error!(error, "failed to read the db");
    }
}

impl From<retcd_mvcc::Error> for CallError {
    fn from(error: retcd_mvcc::Error) -> CallError {
        match error {
            retcd_mvcc::Error::Refused(refusal) => refusal.into(),
            retcd_mvcc::Error::Fault(fault) => (*fault).into(),
        }
    }
}

/// Blocking work is cancelled only when the runtime shuts down.
impl From<tokio::task::JoinError> for CallError {
    fn from(_: tokio::task::JoinError) -> CallError {
        Refusal::Stopped.into()
    }
}

pub fn success_trailers() -> HeaderMap {
    let mut trailers = HeaderMap::with_capacity(1);
    trailers
        .insert(const { HeaderName::from_static("grpc-status") }, const { HeaderValue::from_static("0") });
    trailers
}

/// The name that Go's gRPC library gives a status code, as used in etcd's metrics and logs.
pub(super) fn go_name(code: Code) -> String {
    match code {
        Code::Ok => "OK".to_owned(),
        Code::Cancelled => "Canceled".to_owned(),
        code => format!("{code:?}"),
    }
}
