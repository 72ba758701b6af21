//! gRPC's framing, statuses and metadata, over any HTTP body.
//!
//! tonic's server holds each message whole and re-encodes it. Here an answer is written once, from
//! the db's pages, and a large one leaves in pieces.

mod failure;
mod frames;
mod handler;
mod meter;
mod requests;
mod slow_calls;

pub use tonic::Code;

pub use self::failure::{CallError, Result};
pub use self::frames::{BodyPiece, GrpcReply, ReplySource};
pub use self::handler::Grpc;
pub use self::meter::MeterOptions;
pub use self::requests::{RequestReader, decode};
