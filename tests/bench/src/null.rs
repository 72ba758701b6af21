//! The ceiling: a gRPC server that reads each request and gives an empty answer, on retcd's own
//! HTTP/2 stack. This program becomes one when [`URL_VARIABLE`] is set.

use std::io::{self, Error};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use retcd_net::{Body, Handler, Listener, Remote, ServeOptions, Shutdown, SocketOptions};

pub const URL_VARIABLE: &str = "RETCD_BENCH_NULL_URL";

struct Null;

impl Handler for Null {
    async fn handle(&self, request: Request<Body>, _: &Remote) -> Response<Body> {
        let mut body = request.into_body();
        while let Ok(Some(_)) = body.chunk().await {}
        let status = const { (HeaderName::from_static("grpc-status"), HeaderValue::from_static("0")) };
        let empty_message = Bytes::from_static(&[0; 5]);
        let mut response = Response::new(Body::with_trailers(empty_message, HeaderMap::from_iter([status])));
        response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        response
    }
}

pub fn serve(url: &str) -> io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().thread_name("clients").enable_all().build()?.block_on(async {
        let url = url.parse().map_err(Error::other)?;
        let shutdown = Shutdown::default();
        Listener::bind(&url, &SocketOptions::default())?.serve(
            Null.into(),
            ServeOptions::default(),
            &shutdown,
        )?;
        std::future::pending().await
    })
}
