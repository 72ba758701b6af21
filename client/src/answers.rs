//! The stream type of every call that has more than one response.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{BoxStream, Stream, StreamExt};

use crate::Result;

/// A stream of responses. It ends after an error, and dropping it cancels the call.
#[must_use = "nothing happens unless it is read"]
pub struct Answers<T>(BoxStream<'static, Result<T>>);

impl<T> Answers<T> {
    pub(crate) fn new(stream: impl Stream<Item = Result<T>> + Send + 'static) -> Answers<T> {
        Answers(stream.fuse().boxed())
    }

    /// The next answer, or `None` after the last. Dropping the future loses nothing.
    pub async fn message(&mut self) -> Result<Option<T>> {
        self.0.next().await.transpose()
    }
}

impl<T> Stream for Answers<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<T> fmt::Debug for Answers<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answers").finish_non_exhaustive()
    }
}
