//! Keeps the tokens of the v2 discovery service in a v3 cluster, under the same keys as v3 discovery. A
//! revision of that cluster serves as the v2 index. A token is deleted a fixed time after it was issued.

use std::time::{Duration, SystemTime};

use retcd_client::pb::event::EventType;
use retcd_client::pb::{KeyValue, ResponseHeader};
use retcd_client::{Client, Compare, Delete, Get, Keys, Put, Txn, Watch};

use crate::REGISTRY;
use crate::v2::wire::{INTERNAL, INVALID_FIELD, KEY_EXISTS, KEY_NOT_FOUND, V2Error, V2Node, V2Response};
use crate::v3::{MEMBERS_PREFIX, SIZE_KEY, text};

/// Each token has a key `TIME/TOKEN` below this prefix, which records when it was issued. A lease cannot be
/// used for expiry, since its time starts over at each restart of the store.
const ISSUED_PREFIX: &str = "/_etcd/issued/";
const NAME_BYTES_MAX: usize = 128;
const SIZE_MAX: i64 = 99;
/// This is above the largest size, because surplus members register too, and learn only then that the cluster
/// is full.
const REGISTRATIONS_MAX: i64 = 10 * SIZE_MAX;
const EXPIRY_PAUSE_MAX: Duration = Duration::from_secs(60);
const EXPIRY_BATCH_MAX: i64 = 1000;

pub(super) type V2Result<T> = Result<T, V2Error>;
/// A response, with the store's index for the `X-Etcd-Index` header.
type IndexedResponse = (V2Response, u64);

pub(super) struct TokenStore {
    store: Client,
    life: Duration,
}

/// What a request's path refers to: a token, or one key of it.
pub(super) struct TokenKey {
    token: String,
    part: TokenPart,
}

enum TokenPart {
    Whole,
    Size,
    Member(String),
}

impl TokenStore {
    pub fn new(store: Client, life: Duration) -> TokenStore {
        TokenStore { store, life }
    }

    pub async fn ping(&self) -> V2Result<()> {
        self.store.get(ISSUED_PREFIX).await?;
        Ok(())
    }

    pub async fn issue(&self, size: &str) -> V2Result<String> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|cause| V2Error::new(INTERNAL, "No random bytes", cause))?;
        let key = TokenKey { token: hex::encode(random), part: TokenPart::Size };
        self.create(&key, size).await?;
        Ok(key.token)
    }

    pub async fn get(&self, key: &TokenKey) -> V2Result<IndexedResponse> {
        let found = self.store.get(Keys::prefix(key.stored(&TokenPart::Whole))).await?;
        let index = index_of(found.header);
        let find = |part| found.kvs.iter().find(|pair| pair.key == key.stored(part));
        let node = match &key.part {
            TokenPart::Whole => find(&TokenPart::Size).map(|size| {
                // As in v2, names that begin with an underscore are hidden.
                let mut nodes = Vec::from_iter(found.kvs.iter().filter(|pair| *pair != size).map(node));
                nodes.sort_by_key(|node| node.created_index);
                V2Node { key: key.path(), value: None, dir: true, nodes, ..node(size) }
            }),
            part => find(part).map(node),
        };
        let node = node.ok_or_else(|| V2Error { index, ..key.not_found() })?;
        Ok((V2Response { action: "get".into(), node }, index))
    }

    /// Creates a key. No key is ever replaced, because members that read the old and the new value would
    /// disagree.
    pub async fn create(&self, key: &TokenKey, value: &str) -> V2Result<IndexedResponse> {
        let stored = key.stored(&key.part);
        let txn = Txn::new().when(Compare::absent(&*stored)).then(Put::new(&stored, value));
        let txn = match key.part {
            TokenPart::Whole => return Err(V2Error::invalid("a token is a directory; put its _config/size")),
            TokenPart::Size if !value.parse().is_ok_and(|size| (1..=SIZE_MAX).contains(&size)) => {
                return Err(V2Error::invalid(format_args!("the size must be a number from 1 to {SIZE_MAX}")));
            }
            TokenPart::Size => {
                txn.then(Put::new(format!("{}/{}", issued_key(SystemTime::now()), key.token), ""))
            }
            TokenPart::Member(_) => {
                let count_keys = Get::new(Keys::prefix(key.stored(&TokenPart::Whole))).count_only();
                match self.store.send(count_keys).await?.count {
                    0 => return Err(key.not_found()),
                    REGISTRATIONS_MAX.. => return Err(V2Error::invalid("the token has too many members")),
                    _ => txn.when(Compare::version(key.stored(&TokenPart::Size)).greater_than(0)),
                }
            }
        };
        let written = self.store.send(txn).await?;
        let index = index_of(written.header);
        if !written.succeeded {
            return Err(V2Error { index, ..V2Error::new(KEY_EXISTS, "Key already exists", key.path()) });
        }
        let node = V2Node {
            key: key.path(),
            value: Some(value.into()),
            modified_index: index,
            created_index: index,
            ..V2Node::default()
        };
        Ok((V2Response { action: "create".into(), node }, index))
    }

    /// Removes a member that registered by mistake.
    pub async fn delete(&self, key: &TokenKey) -> V2Result<IndexedResponse> {
        let TokenPart::Member(_) = key.part else {
            return Err(V2Error::invalid("only a member can be deleted"));
        };
        let deleted = self.store.delete(key.stored(&key.part)).await?;
        if deleted.deleted <= 0 {
            return Err(key.not_found());
        }
        let index = index_of(deleted.header);
        let node = V2Node { key: key.path(), modified_index: index, ..V2Node::default() };
        Ok((V2Response { action: "delete".into(), node }, index))
    }

    /// Waits for the first change at or after the index `from`. Past changes are derived from the current
    /// keys, so that compaction cannot hide them.
    pub async fn wait(&self, key: &TokenKey, from: Option<u64>) -> V2Result<IndexedResponse> {
        let keys = match &key.part {
            TokenPart::Whole => Keys::prefix(key.stored(&TokenPart::Member(String::new()))),
            part => key.stored(part).into(),
        };
        let (answer, index) =
            self.get(&TokenKey { token: key.token.clone(), part: TokenPart::Whole }).await?;
        let is_wanted = |node: &V2Node| matches!(key.part, TokenPart::Whole) || node.key == key.path();
        let mut past = answer.node.nodes.into_iter().filter(is_wanted);
        if let Some(node) = past.find(|node| from.is_some_and(|from| node.created_index >= from)) {
            return Ok((V2Response { action: "create".into(), node }, index));
        }
        let start = i64::try_from(from.unwrap_or(0).max(index + 1)).unwrap_or(i64::MAX);
        let mut changes = self.store.watch(Watch::new(keys).start_revision(start)).await?;
        loop {
            let Some(event) = changes.message().await?.events.into_iter().next() else { continue };
            let action = if event.r#type() == EventType::Put { "create" } else { "delete" };
            let node = node(&event.kv.unwrap_or_default());
            let index = node.modified_index;
            return Ok((V2Response { action: action.into(), node }, index));
        }
    }

    pub async fn expire(&self) {
        loop {
            if let Err(error) = self.delete_expired().await {
                tracing::warn!(%error, "cannot remove expired tokens; trying again later");
            }
            tokio::time::sleep(EXPIRY_PAUSE_MAX.min(self.life / 4)).await;
        }
    }

    async fn delete_expired(&self) -> retcd_client::Result<()> {
        let oldest = SystemTime::now().checked_sub(self.life).unwrap_or(SystemTime::UNIX_EPOCH);
        loop {
            let batch = Get::new(Keys::between(ISSUED_PREFIX, issued_key(oldest))).limit(EXPIRY_BATCH_MAX);
            let expired = self.store.send(batch).await?;
            for issued in &expired.kvs {
                let token = text(&issued.key).rsplit('/').next().unwrap_or_default().to_owned();
                let keys = Keys::prefix(TokenKey { token, part: TokenPart::Whole }.stored(&TokenPart::Whole));
                self.store.send(Txn::new().then(Delete::new(keys)).then(Delete::new(&*issued.key))).await?;
            }
            if !expired.more {
                return Ok(());
            }
        }
    }
}

impl TokenKey {
    /// Parses `/TOKEN`, `/TOKEN/_config/size` or `/TOKEN/MEMBER`.
    pub fn parse(path: &str) -> V2Result<TokenKey> {
        let is_name = |name: &str| {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            is_plain && !name.starts_with('_') && (1..=NAME_BYTES_MAX).contains(&name.len())
        };
        let trimmed = path.trim_matches('/');
        let (token, part) = match trimmed.split_once('/') {
            None => (trimmed, Some(TokenPart::Whole)),
            Some((token, SIZE_KEY)) => (token, Some(TokenPart::Size)),
            Some((token, id)) => (token, is_name(id).then(|| TokenPart::Member(id.into()))),
        };
        let key = part.filter(|_| is_name(token)).map(|part| TokenKey { token: token.into(), part });
        key.ok_or_else(|| V2Error::new(KEY_NOT_FOUND, "Key not found", "get a token from /new?size=3"))
    }

    /// The v3 key for a part of this token. For the whole token it is the prefix of its keys.
    fn stored(&self, part: &TokenPart) -> String {
        match part {
            TokenPart::Whole => format!("{REGISTRY}/{}/", self.token),
            TokenPart::Size => format!("{REGISTRY}/{}/{SIZE_KEY}", self.token),
            TokenPart::Member(id) => format!("{REGISTRY}/{}/{MEMBERS_PREFIX}{id}", self.token),
        }
    }

    fn path(&self) -> String {
        v2_path(&self.stored(&self.part))
    }

    fn not_found(&self) -> V2Error {
        V2Error::new(KEY_NOT_FOUND, "Key not found", self.path())
    }
}

impl V2Error {
    fn new(error_code: u32, message: &str, cause: impl ToString) -> V2Error {
        V2Error { error_code, message: message.into(), cause: cause.to_string(), index: 0 }
    }

    pub(super) fn invalid(cause: impl ToString) -> V2Error {
        V2Error::new(INVALID_FIELD, "Invalid field", cause)
    }
}

impl From<retcd_client::Error> for V2Error {
    fn from(cause: retcd_client::Error) -> V2Error {
        V2Error::new(INTERNAL, "The store failed", cause)
    }
}

fn node(pair: &KeyValue) -> V2Node {
    V2Node {
        key: v2_path(&text(&pair.key)),
        value: Some(text(&pair.value)),
        modified_index: pair.mod_revision as u64,
        created_index: pair.create_revision as u64,
        ..V2Node::default()
    }
}

/// Converts a v3 key to its v2 path, in which members lie directly below their token.
fn v2_path(stored: &str) -> String {
    let (above, name) = stored.trim_end_matches('/').rsplit_once('/').unwrap_or_default();
    let above = above.strip_suffix("/members").filter(|token| token.len() > REGISTRY.len()).unwrap_or(above);
    format!("{above}/{name}")
}

fn issued_key(time: SystemTime) -> String {
    format!(
        "{ISSUED_PREFIX}{:016}",
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis()
    )
}

fn index_of(header: Option<ResponseHeader>) -> u64 {
    header.unwrap_or_default().revision as u64
}
