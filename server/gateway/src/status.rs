//! How a call ended, as gRPC says it and as HTTP does.

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use percent_encoding::percent_decode;
use retcd_net::Body;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(u8);

impl Code {
    pub const CANCELLED: Code = Code(1);
    pub const INVALID_ARGUMENT: Code = Code(3);
    pub const DEADLINE_EXCEEDED: Code = Code(4);
    pub const NOT_FOUND: Code = Code(5);
    pub const RESOURCE_EXHAUSTED: Code = Code(8);
    pub const UNIMPLEMENTED: Code = Code(12);
    pub const INTERNAL: Code = Code(13);
    pub const UNAUTHENTICATED: Code = Code(16);
}

/// The HTTP status for each gRPC code.
const HTTP_STATUSES: [u16; 17] =
    [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];

#[derive(Debug, PartialEq, Eq)]
pub struct Status {
    pub code: Code,
    pub message: String,
}

impl Status {
    pub fn new(code: Code, message: impl ToString) -> Status {
        Status { code, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Status {
        Status::new(Code::INVALID_ARGUMENT, message)
    }

    /// The failure that these headers or trailers report, if any.
    pub fn check(headers: &HeaderMap) -> Result<(), Status> {
        match headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok()) {
            None | Some(0) => Ok(()),
            Some(code) => {
                let message = headers.get("grpc-message").map_or(&[][..], HeaderValue::as_bytes);
                Err(Status::new(Code(code), percent_decode(message).decode_utf8_lossy()))
            }
        }
    }

    pub fn http_status(&self) -> StatusCode {
        let known = HTTP_STATUSES.get(usize::from(self.code.0));
        known
            .and_then(|status| StatusCode::from_u16(*status).ok())
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn response(&self) -> Response<Body> {
        let mut response = crate::json_response(self.http_status(), self.json().to_string());
        if self.code == Code::UNAUTHENTICATED {
            let challenge = HeaderValue::try_from(&self.message);
            response.headers_mut().extend(challenge.map(|text| (WWW_AUTHENTICATE, text)));
        }
        response
    }

    /// The last line of a stream.
    pub fn line(&self) -> Vec<u8> {
        format!("{}\n", json!({ "error": self.json() })).into_bytes()
    }

    fn json(&self) -> Value {
        json!({ "code": self.code.0, "message": self.message })
    }
}
