//! The gRPC status of a failed call, and the HTTP status and JSON body that stand for it.

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use percent_encoding::percent_decode;
use retcd_net::Body;
use serde_json::{Value, json};
use tonic::Code;

/// The HTTP status for each gRPC code.
const HTTP_STATUSES: [u16; 17] =
    [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];

#[derive(Debug, PartialEq, Eq)]
pub struct GrpcStatus {
    pub code: Code,
    pub message: String,
}

impl GrpcStatus {
    pub fn new(code: Code, message: impl ToString) -> GrpcStatus {
        GrpcStatus { code, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> GrpcStatus {
        GrpcStatus::new(Code::InvalidArgument, message)
    }

    /// Fails with the status that these headers or trailers report, unless that is OK or absent.
    pub fn check(headers: &HeaderMap) -> Result<(), GrpcStatus> {
        match headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok()) {
            None | Some(0) => Ok(()),
            Some(code) => {
                let message = headers.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
                Err(GrpcStatus::new(Code::from_i32(code), percent_decode(message).decode_utf8_lossy()))
            }
        }
    }

    pub fn http_status(&self) -> StatusCode {
        StatusCode::from_u16(HTTP_STATUSES[self.code as usize]).expect("the table holds HTTP statuses")
    }

    pub fn response(&self) -> Response<Body> {
        let mut response = crate::json_response(self.http_status(), self.json().to_string());
        if self.code == Code::Unauthenticated
            && let Ok(challenge) = HeaderValue::try_from(&self.message)
        {
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }

    /// The status as the last line of a stream.
    pub fn line(&self) -> Vec<u8> {
        format!("{}\n", json!({ "error": self.json() })).into_bytes()
    }

    fn json(&self) -> Value {
        json!({ "code": self.code as i32, "message": self.message })
    }
}
