//! The [`Client`] handle, and the paths that all its calls take: `send_as` for a call with one response, and
//! `open` for a stream. The methods for particular calls are in `kv`, `lease`, `watch` and `admin`.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::metadata::MetadataValue;
use tonic_prost::ProstCodec;

use crate::namespace::Namespace;
use crate::request::{Repeat, Request, Rpc};
use crate::{Answers, Error, Result, Transport};

/// A handle on a cluster. Clones are cheap, and share the connections and the login.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) namespace: Namespace,
    pub(crate) limits: CallLimits,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CallLimits {
    pub timeout: Option<Duration>,
    pub request_bytes_max: usize,
    pub answer_bytes_max: usize,
}

impl Client {
    pub(crate) fn new(transport: Transport, limits: CallLimits) -> Client {
        Client { transport, namespace: Namespace::default(), limits }
    }

    /// Sends a [`Get`](crate::Get), [`Put`](crate::Put), [`Delete`](crate::Delete) or
    /// [`Txn`](crate::Txn), or any request of [`pb`](crate::pb) that has one answer.
    pub async fn send<R: Request>(&self, request: R) -> Result<R::Response> {
        let message = request.into_message();
        self.send_as(message.repeat(), message).await
    }

    /// A client that adds `prefix` to every key in its requests, and removes it from those in responses. The
    /// key ranges of role permissions are not prefixed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let member = retcd_server::embed::Server::temporary().await?;
    /// # let client = member.client();
    /// client.namespace("app/").put("colour", "red").await?;
    /// assert_eq!(client.get("app/colour").await?.count, 1);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn namespace(&self, prefix: impl AsRef<[u8]>) -> Client {
        Client { namespace: self.namespace.within(prefix.as_ref()), ..self.clone() }
    }

    /// The same client with another [timeout](crate::Builder::timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Client {
        Client { limits: CallLimits { timeout: timeout.into(), ..self.limits }, ..self.clone() }
    }

    /// A client that uses the same connections with another [token](crate::Builder::token), for a program
    /// that acts for its callers.
    pub fn with_token(&self, token: impl Into<String>) -> Result<Client> {
        Ok(Client { transport: self.transport.with_token(token.into())?, ..self.clone() })
    }

    /// A client with these settings and a connection of its own to one member, for calls that are about
    /// the member that answers.
    pub fn at(&self, endpoint: &str) -> Result<Client> {
        Ok(Client { transport: self.transport.at(endpoint)?, ..self.clone() })
    }

    /// The endpoints that calls are spread over.
    pub fn endpoints(&self) -> Vec<String> {
        self.transport.pool().endpoints()
    }

    /// Replaces the endpoints, for all clones. Calls under way go on.
    pub fn set_endpoints(&self, endpoints: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.transport.pool().set_endpoints(&owned(endpoints))
    }

    /// Replaces the endpoints with the client URLs of the cluster's voting members.
    pub async fn sync_endpoints(&self) -> Result<()> {
        let voters = self.member_list().await?.members.into_iter().filter(|member| !member.is_learner);
        self.set_endpoints(voters.flat_map(|member| member.client_ur_ls))
    }

    /// The connections and the login, for tonic's generated clients and for forwarding calls.
    pub fn transport(&self) -> Transport {
        self.transport.clone()
    }

    /// Sends a message with the given retry policy, for a caller that knows better than the message whether
    /// it may be repeated.
    pub(crate) async fn send_as<M: Rpc>(&self, repeat: Repeat, mut message: M) -> Result<M::Answer> {
        message.add_prefix(&self.namespace);
        let len = message.encoded_len();
        let max = self.limits.request_bytes_max;
        if len > max {
            return Err(Error::Invalid(format!(
                "the request has {len} bytes, and the client's limit is {max}; send less, or raise it and the server's"
            )));
        }
        let attempt = || {
            let mut grpc = self.grpc();
            let request = tonic::Request::new(message.clone());
            async move {
                Ok(grpc.unary(request, PathAndQuery::from_static(M::PATH), ProstCodec::default()).await?)
            }
        };
        let mut answer = self.retrying(repeat, attempt).await?.into_inner();
        M::strip_prefix(&mut answer, &self.namespace);
        Ok(answer)
    }

    /// Makes one attempt to open a stream, and returns its first response and the rest. It waits for the
    /// first response, because a member that refuses the call sends its error in place of that.
    pub(crate) async fn open<M, A>(
        &self,
        path: &'static str,
        requests: BoxStream<'static, M>,
        needs_leader: bool,
    ) -> Result<(A, Answers<A>)>
    where
        M: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut request = tonic::Request::new(requests);
        if needs_leader {
            request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        }
        let opened =
            self.grpc().streaming(request, PathAndQuery::from_static(path), ProstCodec::default()).await;
        let mut answers = Answers::new(opened?.into_inner().map_err(Error::from));
        let first = answers.message().await?.ok_or_else(ended_early)?;
        Ok((first, answers))
    }

    /// Sends a read that has many responses. It is retried only until the first one arrives.
    pub(crate) async fn read_stream<M, A>(&self, path: &'static str, request: M) -> Result<Answers<A>>
    where
        M: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        let needs_leader = false;
        let attempt = || self.open(path, stream::iter([request.clone()]).boxed(), needs_leader);
        let (first, rest) = self.retrying(Repeat::Freely, attempt).await?;
        Ok(Answers::new(stream::iter([Ok(first)]).chain(rest)))
    }

    fn grpc(&self) -> Grpc<Transport> {
        Grpc::new(self.transport()).max_decoding_message_size(self.limits.answer_bytes_max)
    }
}

pub(crate) fn ended_early() -> Error {
    Error::Disconnected("the member ended the stream".into())
}

pub(crate) fn owned(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    texts.into_iter().map(|text| text.as_ref().to_owned()).collect()
}
