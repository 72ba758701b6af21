//! Builders for transactions and their conditions. A [`Txn`] is sent with
//! [`Client::send`](crate::Client::send).

use crate::Keys;
use crate::keys::copy;
use crate::pb::compare::{CompareResult, CompareTarget, TargetUnion};
use crate::pb::{self, RequestOp, TxnRequest};
use crate::request::operation;

/// Conditions, and two lists of steps of which one is applied, atomically. Each method adds to its list.
///
/// ```
/// use retcd_client::{Compare, Get, Put, Txn};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let member = retcd_server::embed::Server::temporary().await?;
/// # let client = member.client();
/// let create = Txn::new().when(Compare::absent("id")).then(Put::new("id", "1")).otherwise(Get::new("id"));
/// assert!(client.send(create.clone()).await?.succeeded);
/// assert!(!client.send(create).await?.succeeded);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Txn(TxnRequest);

operation!(Txn, TxnRequest -> TxnResponse, RequestTxn);

/// A condition of a [`Txn`]. On a range it must hold for every key.
#[derive(Clone, Debug)]
#[must_use]
pub struct Compare(pb::Compare);

/// The left side of a [`Compare`]: a number or the value of some keys.
#[derive(Clone, Debug)]
#[must_use]
pub struct Comparison<T> {
    keys: Keys,
    target: CompareTarget,
    operand: fn(T) -> TargetUnion,
}

impl Txn {
    /// No conditions and no steps.
    pub fn new() -> Txn {
        Txn::default()
    }

    /// Adds a condition.
    pub fn when(mut self, condition: Compare) -> Txn {
        self.0.compare.push(condition.0);
        self
    }

    /// Adds a step for when all conditions hold: a `Get`, `Put`, `Delete` or `Txn`.
    pub fn then(mut self, step: impl Into<RequestOp>) -> Txn {
        self.0.success.push(step.into());
        self
    }

    /// Adds a step for when a condition does not hold.
    pub fn otherwise(mut self, step: impl Into<RequestOp>) -> Txn {
        self.0.failure.push(step.into());
        self
    }
}

impl Compare {
    /// Holds if none of the keys exists.
    pub fn absent(keys: impl Into<Keys>) -> Compare {
        Compare::create_revision(keys).equals(0)
    }

    /// No comparison holds for the value of a missing key.
    pub fn value<V: AsRef<[u8]>>(keys: impl Into<Keys>) -> Comparison<V> {
        Comparison::new(keys, CompareTarget::Value, |value| TargetUnion::Value(copy(value)))
    }

    /// The number of puts since the key was created; 0 if it is missing.
    pub fn version(keys: impl Into<Keys>) -> Comparison<i64> {
        Comparison::new(keys, CompareTarget::Version, TargetUnion::Version)
    }

    /// The revision that created the key; 0 if it is missing.
    pub fn create_revision(keys: impl Into<Keys>) -> Comparison<i64> {
        Comparison::new(keys, CompareTarget::Create, TargetUnion::CreateRevision)
    }

    /// The revision of the key's last put; 0 if it is missing.
    pub fn mod_revision(keys: impl Into<Keys>) -> Comparison<i64> {
        Comparison::new(keys, CompareTarget::Mod, TargetUnion::ModRevision)
    }

    /// The key's lease; 0 if it has none.
    pub fn lease(keys: impl Into<Keys>) -> Comparison<i64> {
        Comparison::new(keys, CompareTarget::Lease, TargetUnion::Lease)
    }
}

impl<T> Comparison<T> {
    /// `==`
    pub fn equals(self, other: T) -> Compare {
        self.is(CompareResult::Equal, other)
    }

    /// `!=`
    pub fn differs_from(self, other: T) -> Compare {
        self.is(CompareResult::NotEqual, other)
    }

    /// `<`
    pub fn less_than(self, other: T) -> Compare {
        self.is(CompareResult::Less, other)
    }

    /// `>`
    pub fn greater_than(self, other: T) -> Compare {
        self.is(CompareResult::Greater, other)
    }

    fn new(keys: impl Into<Keys>, target: CompareTarget, operand: fn(T) -> TargetUnion) -> Comparison<T> {
        Comparison { keys: keys.into(), target, operand }
    }

    fn is(self, result: CompareResult, other: T) -> Compare {
        let (key, range_end) = self.keys.into_bounds();
        let target_union = Some((self.operand)(other));
        Compare(pb::Compare {
            result: result.into(),
            target: self.target.into(),
            key,
            range_end,
            target_union,
        })
    }
}
