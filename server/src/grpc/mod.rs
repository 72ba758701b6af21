//! gRPC's framing, statuses and metrics, over any HTTP body.
//!
//! tonic's server holds each message whole and re-encodes it. Here an answer is written once, from
//! the db's pages, and a large one leaves in pieces.

mod failure;
mod frames;
mod meter;
mod requests;
mod slow_calls;

pub use tonic::Code;

pub use self::failure::{CallError, Result, success_trailers};
pub use self::frames::{BodyPiece, GrpcReply, MessageBoundary, ReplySource};
pub use self::meter::{CallMeasurement, Meter, MeterOptions};
pub use self::requests::{RequestReader, decode};
