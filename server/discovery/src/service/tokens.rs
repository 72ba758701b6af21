//! Tokens in a v3 store, laid out as for v3 discovery. A v2 index is a revision there.

use std::time::{Duration, SystemTime};

use retcd_client::pb::event::EventType;
use retcd_client::pb::{KeyValue, ResponseHeader};
use retcd_client::{Client, Compare, Delete, Get, Keys, Put, Txn, Watch};

use crate::REGISTRY;
use crate::v2::wire::{Answer, INTERNAL, INVALID_FIELD, KEY_EXISTS, KEY_NOT_FOUND, Node, Refusal};
use crate::v3::{MEMBERS_PREFIX, SIZE_KEY, text};

/// Below it, each token's time of issue and name. A lease would start over at each restart of the store.
const BIRTHS: &str = "/_etcd/issued/";
const NAME_BYTES_MAX: usize = 128;
const SIZE_MAX: i64 = 99;
/// Latecomers register too, and learn only then that they are.
const REGISTRATIONS_MAX: i64 = 10 * SIZE_MAX;
const SWEEP_PAUSE_MAX: Duration = Duration::from_secs(60);
const SWEPT_AT_ONCE: i64 = 1000;

pub(super) type Outcome<T> = Result<T, Refusal>;
/// With the store's index.
type Indexed = (Answer, u64);

pub(super) struct Tokens {
    store: Client,
    life: Duration,
}

pub(super) struct Key {
    token: String,
    part: Part,
}

enum Part {
    Whole,
    Size,
    Member(String),
}

impl Tokens {
    pub fn new(store: Client, life: Duration) -> Tokens {
        Tokens { store, life }
    }

    pub async fn ping(&self) -> Outcome<()> {
        Ok(self.store.get(BIRTHS).await.map(drop)?)
    }

    pub async fn issue(&self, size: &str) -> Outcome<String> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|cause| Refusal::new(INTERNAL, "No random bytes", cause))?;
        let key = Key { token: hex::encode(random), part: Part::Size };
        self.create(&key, size).await.map(|_| key.token)
    }

    pub async fn get(&self, key: &Key) -> Outcome<Indexed> {
        let found = self.store.get(Keys::prefix(key.stored(&Part::Whole))).await?;
        let (index, find) =
            (index_of(found.header), |part| found.kvs.iter().find(|pair| pair.key == key.stored(part)));
        let node = match &key.part {
            Part::Whole => find(&Part::Size).map(|size| {
                // As in v2, names that begin with an underscore are hidden.
                let mut nodes = Vec::from_iter(found.kvs.iter().filter(|pair| *pair != size).map(node));
                nodes.sort_by_key(|node| node.created_index);
                Node { key: key.path(), value: None, dir: true, nodes, ..node(size) }
            }),
            part => find(part).map(node),
        };
        let node = node.ok_or_else(|| Refusal { index, ..key.not_found() })?;
        Ok((Answer { action: "get".into(), node }, index))
    }

    /// No key is ever replaced: founders that have read it would disagree.
    pub async fn create(&self, key: &Key, value: &str) -> Outcome<Indexed> {
        let stored = key.stored(&key.part);
        let txn = Txn::new().when(Compare::absent(&*stored)).then(Put::new(&stored, value));
        let txn = match key.part {
            Part::Whole => return Err(Refusal::invalid("a token is a directory; put its _config/size")),
            Part::Size if !value.parse().is_ok_and(|size| (1..=SIZE_MAX).contains(&size)) => {
                return Err(Refusal::invalid(format_args!("the size must be a number from 1 to {SIZE_MAX}")));
            }
            Part::Size => txn.then(Put::new(format!("{}/{}", birth_key(SystemTime::now()), key.token), "")),
            Part::Member(_) => {
                match self
                    .store
                    .send(Get::new(Keys::prefix(key.stored(&Part::Whole))).count_only())
                    .await?
                    .count
                {
                    0 => return Err(key.not_found()),
                    REGISTRATIONS_MAX.. => return Err(Refusal::invalid("the token has too many members")),
                    _ => txn.when(Compare::version(key.stored(&Part::Size)).greater_than(0)),
                }
            }
        };
        let written = self.store.send(txn).await?;
        let index = index_of(written.header);
        if !written.succeeded {
            return Err(Refusal { index, ..Refusal::new(KEY_EXISTS, "Key already exists", key.path()) });
        }
        let node = Node {
            key: key.path(),
            value: Some(value.into()),
            modified_index: index,
            created_index: index,
            ..Node::default()
        };
        Ok((Answer { action: "create".into(), node }, index))
    }

    /// Takes back a member that registered by mistake.
    pub async fn delete(&self, key: &Key) -> Outcome<Indexed> {
        let Part::Member(_) = key.part else { return Err(Refusal::invalid("only a member can be deleted")) };
        let deleted = self.store.delete(key.stored(&key.part)).await?;
        let index = index_of(deleted.header);
        let node = Node { key: key.path(), modified_index: index, ..Node::default() };
        (deleted.deleted > 0)
            .then(|| (Answer { action: "delete".into(), node }, index))
            .ok_or_else(|| key.not_found())
    }

    /// The first change at or after the index `from`. Past ones are told from the keys, so that no
    /// compaction can hide them.
    pub async fn wait(&self, key: &Key, from: Option<u64>) -> Outcome<Indexed> {
        let keys = match &key.part {
            Part::Whole => Keys::prefix(key.stored(&Part::Member(String::new()))),
            part => key.stored(part).into(),
        };
        let (answer, index) = self.get(&Key { token: key.token.clone(), part: Part::Whole }).await?;
        let is_wanted = |node: &Node| matches!(key.part, Part::Whole) || node.key == key.path();
        let mut past = answer.node.nodes.into_iter().filter(is_wanted);
        if let Some(node) = past.find(|node| from.is_some_and(|from| node.created_index >= from)) {
            return Ok((Answer { action: "create".into(), node }, index));
        }
        let start = i64::try_from(from.unwrap_or(0).max(index + 1)).unwrap_or(i64::MAX);
        let mut changes = self.store.watch(Watch::new(keys).start_revision(start)).await?;
        loop {
            let Some(event) = changes.message().await?.events.into_iter().next() else { continue };
            let (action, node) = (event.r#type(), node(&event.kv.unwrap_or_default()));
            let (action, index) =
                (if action == EventType::Put { "create" } else { "delete" }, node.modified_index);
            return Ok((Answer { action: action.into(), node }, index));
        }
    }

    pub async fn expire(&self) {
        loop {
            if let Err(error) = self.sweep().await {
                tracing::warn!(%error, "cannot remove expired tokens; trying again later");
            }
            tokio::time::sleep(SWEEP_PAUSE_MAX.min(self.life / 4)).await;
        }
    }

    async fn sweep(&self) -> retcd_client::Result<()> {
        let oldest = SystemTime::now().checked_sub(self.life).unwrap_or(SystemTime::UNIX_EPOCH);
        loop {
            let expired = self
                .store
                .send(Get::new(Keys::between(BIRTHS, birth_key(oldest))).limit(SWEPT_AT_ONCE))
                .await?;
            for birth in &expired.kvs {
                let token = text(&birth.key).rsplit('/').next().unwrap_or_default().to_owned();
                let keys = Keys::prefix(Key { token, part: Part::Whole }.stored(&Part::Whole));
                self.store.send(Txn::new().then(Delete::new(keys)).then(Delete::new(&*birth.key))).await?;
            }
            if !expired.more {
                return Ok(());
            }
        }
    }
}

impl Key {
    /// `/TOKEN`, `/TOKEN/_config/size` or `/TOKEN/MEMBER`
    pub fn parse(path: &str) -> Outcome<Key> {
        let is_name = |name: &str| {
            let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            is_plain && !name.starts_with('_') && (1..=NAME_BYTES_MAX).contains(&name.len())
        };
        let trimmed = path.trim_matches('/');
        let (token, part) = match trimmed.split_once('/') {
            None => (trimmed, Some(Part::Whole)),
            Some((token, SIZE_KEY)) => (token, Some(Part::Size)),
            Some((token, id)) => (token, is_name(id).then(|| Part::Member(id.into()))),
        };
        let key = part.filter(|_| is_name(token)).map(|part| Key { token: token.into(), part });
        key.ok_or_else(|| Refusal::new(KEY_NOT_FOUND, "Key not found", "get a token from /new?size=3"))
    }

    fn stored(&self, part: &Part) -> String {
        match part {
            Part::Whole => format!("{REGISTRY}/{}/", self.token),
            Part::Size => format!("{REGISTRY}/{}/{SIZE_KEY}", self.token),
            Part::Member(id) => format!("{REGISTRY}/{}/{MEMBERS_PREFIX}{id}", self.token),
        }
    }

    fn path(&self) -> String {
        v2_path(&self.stored(&self.part))
    }

    fn not_found(&self) -> Refusal {
        Refusal::new(KEY_NOT_FOUND, "Key not found", self.path())
    }
}

impl Refusal {
    fn new(error_code: u32, message: &str, cause: impl ToString) -> Refusal {
        Refusal { error_code, message: message.into(), cause: cause.to_string(), index: 0 }
    }

    pub(super) fn invalid(cause: impl ToString) -> Refusal {
        Refusal::new(INVALID_FIELD, "Invalid field", cause)
    }
}

impl From<retcd_client::Error> for Refusal {
    fn from(cause: retcd_client::Error) -> Refusal {
        Refusal::new(INTERNAL, "The store failed", cause)
    }
}

fn node(pair: &KeyValue) -> Node {
    let (modified_index, created_index) = (pair.mod_revision as u64, pair.create_revision as u64);
    Node {
        key: v2_path(&text(&pair.key)),
        value: Some(text(&pair.value)),
        modified_index,
        created_index,
        ..Node::default()
    }
}

/// There the members lie directly below their token.
fn v2_path(stored: &str) -> String {
    let (above, name) = stored.trim_end_matches('/').rsplit_once('/').unwrap_or_default();
    let above = above.strip_suffix("/members").filter(|token| token.len() > REGISTRY.len()).unwrap_or(above);
    format!("{above}/{name}")
}

fn birth_key(time: SystemTime) -> String {
    format!("{BIRTHS}{:016}", time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis())
}

fn index_of(header: Option<ResponseHeader>) -> u64 {
    header.unwrap_or_default().revision as u64
}
