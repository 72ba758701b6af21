//! `/debug/pprof/`, which serves CPU profiles in the format that `go tool pprof` reads.

use std::time::Duration;

use http::{Response, StatusCode, Uri};
use retcd_net::{Body, respond};

pub const PREFIX: &str = "/debug/pprof";

const SECONDS_DEFAULT: u64 = 30;
const SECONDS_MAX: u64 = 3600;
const INDEX: &str = r#"<!DOCTYPE html>
<title>/debug/pprof/</title>
<p><a href="/debug/pprof/profile?seconds=30">profile</a>: where the CPU time of the next 30 seconds goes.
Read it with <code>go tool pprof</code>.
<p>Go's heap, goroutine, block and mutex profiles have no counterpart in retcd.
"#;

pub async fn handle(uri: Uri) -> Response<Body> {
    match uri.path().strip_prefix(PREFIX) {
        Some("" | "/") => respond::ok("text/html; charset=utf-8", INDEX),
        Some("/profile") => cpu(uri.query().unwrap_or_default()).await,
        _ => respond::error(StatusCode::NOT_FOUND, "Unknown profile; retcd has only /debug/pprof/profile"),
    }
}

async fn cpu(query: &str) -> Response<Body> {
    let given = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "seconds");
    let seconds = match given {
        Some((_, text)) => text.parse::<u64>(),
        None => Ok(SECONDS_DEFAULT),
    };
    let Ok(seconds @ 1..=SECONDS_MAX) = seconds else {
        return respond::error(
            StatusCode::BAD_REQUEST,
            format_args!("seconds must be from 1 to {SECONDS_MAX}"),
        );
    };
    match retcd_telemetry::traces::cpu_profile(Duration::from_secs(seconds)).await {
        Ok(profile) => respond::ok("application/octet-stream", profile),
        Err(cause) => respond::error(
            StatusCode::INTERNAL_SERVER_ERROR,
            format_args!("Could not enable CPU profiling: {cause}"),
        ),
    }
}
