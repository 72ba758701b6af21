//! Transactions, in two steps: a plan that can be refused, then an execution that cannot.

use std::cmp::Ordering;

use retcd_formats::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, RangeRequest, RequestOp, TxnRequest};
use retcd_formats::{KeyRange, KeyValueRef, Refusal, wire};

use super::answer::Outliner;
use super::{HeaderFields, WriteAnswer};
use crate::{Fault, Leases, Result, Store, View};

const SUCCEEDED: u32 = 2;
const RESPONSES: u32 = 3;
/// The fields of a `ResponseOp`.
const RANGE: u32 = 1;
const PUT: u32 = 2;
const DELETE_RANGE: u32 = 3;
const TXN: u32 = 4;

/// The branches that a transaction takes.
pub struct TxnPlan<'a> {
    succeeded: bool,
    ops: &'a [RequestOp],
    /// One for each transaction in `ops`.
    nested: Vec<TxnPlan<'a>>,
}

/// Whether a transaction can be answered from a view. One that nests another never is.
pub fn is_read_only(request: &TxnRequest) -> bool {
    all_ranges(request, |_| true)
}

pub fn is_serializable(request: &TxnRequest) -> bool {
    all_ranges(request, |range| range.serializable)
}

/// Whether one of its own ranges names a revision, which may be compacted or yet to come.
pub fn reads_history(request: &TxnRequest) -> bool {
    ranges_of(request).any(|range| range.revision != 0)
}

/// Those of both branches, but not those of nested transactions.
pub fn ranges_of(request: &TxnRequest) -> impl Iterator<Item = &RangeRequest> {
    request.success.iter().chain(&request.failure).filter_map(|op| match &op.request {
        Some(Request::RequestRange(range)) => Some(range),
        _ => None,
    })
}

fn all_ranges(request: &TxnRequest, test: impl Fn(&RangeRequest) -> bool) -> bool {
    let mut ops = request.success.iter().chain(&request.failure);
    ops.all(|op| matches!(&op.request, Some(Request::RequestRange(range)) if test(range)))
}

impl<'a> TxnPlan<'a> {
    /// Evaluates every comparison on the way, nested ones too, before anything is written.
    pub fn new(view: &View, request: &'a TxnRequest) -> Result<TxnPlan<'a>, Fault> {
        let mut succeeded = true;
        for compare in &request.compare {
            succeeded = succeeded && holds(view, compare)?;
        }
        let ops = if succeeded { &request.success } else { &request.failure };
        let nested = ops.iter().filter_map(|op| match &op.request {
            Some(Request::RequestTxn(nested)) => Some(TxnPlan::new(view, nested)),
            _ => None,
        });
        Ok(TxnPlan { succeeded, ops, nested: nested.collect::<Result<_, _>>()? })
    }

    /// Refuses the plan if one of its operations would fail. `with_ranges` is about the outermost ranges only.
    pub fn check(&self, view: &View, leases: &Leases, with_ranges: bool) -> Result<(), Refusal> {
        let mut nested = self.nested.iter();
        self.ops.iter().try_for_each(|op| match &op.request {
            Some(Request::RequestRange(range)) if with_ranges => check_revision(view, range.revision),
            Some(Request::RequestPut(put)) => view.check_put(put, leases),
            Some(Request::RequestTxn(_)) => {
                nested.next().map_or(Ok(()), |plan| plan.check(view, leases, true))
            }
            _ => Ok(()),
        })
    }
}

/// Unlike a plain Range, one in a transaction takes a negative revision for an old one.
fn check_revision(view: &View, revision: i64) -> Result<(), Refusal> {
    if revision != 0 && revision < view.compacted {
        Err(Refusal::Compacted)
    } else {
        view.resolve(revision).map(drop)
    }
}

impl View {
    /// Appends the `TxnResponse` of a transaction that [`is_read_only`].
    pub fn txn(&self, request: &TxnRequest, header_fields: HeaderFields, out: &mut Vec<u8>) -> Result<()> {
        let plan = TxnPlan::new(self, request)?;
        header_fields.put_header(self.revision, out);
        wire::put_int(out, SUCCEEDED, plan.succeeded.into());
        for op in plan.ops {
            if let Some(Request::RequestRange(range)) = &op.request {
                check_revision(self, range.revision)?;
                wire::put_nested(out, RESPONSES, |out| {
                    wire::put_nested(out, RANGE, |out| self.range(range, HeaderFields::default(), out))
                })?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// Executes a plan that has passed its check, and answers with a `TxnResponse`. To be answered, it must
    /// have passed with its ranges.
    pub fn txn(&mut self, plan: &TxnPlan<'_>, header_fields: Option<HeaderFields>) -> Result<WriteAnswer> {
        self.counters.txns += 1;
        let mut answer = Outliner::new(header_fields);
        self.execute(plan, &mut answer)?;
        Ok(self.end_with(answer))
    }

    fn execute(&mut self, plan: &TxnPlan<'_>, answer: &mut Outliner) -> Result<(), Fault> {
        answer.int(SUCCEEDED, plan.succeeded.into());
        let mut nested = plan.nested.iter();
        for request in plan.ops.iter().filter_map(|op| op.request.as_ref()) {
            answer.nested(RESPONSES, |answer| match request {
                Request::RequestRange(range) => answer.nested(RANGE, |answer| {
                    let now = self.moment();
                    answer.inner_header(now.revision());
                    answer.range(range, if range.revision > 0 { range.revision.into() } else { now });
                    Ok(())
                }),
                Request::RequestPut(put) => answer.nested(PUT, |answer| {
                    answer.inner_header(self.txn_revision());
                    self.put_in_txn(put, answer)
                }),
                Request::RequestDeleteRange(delete) => {
                    answer.nested(DELETE_RANGE, |answer| self.delete_in_txn(delete, answer, true))
                }
                Request::RequestTxn(_) => answer.nested(TXN, |answer| {
                    answer.inner_header(0);
                    self.execute(nested.next().expect("a plan for each nested transaction"), answer)
                }),
            })?;
        }
        Ok(())
    }
}

/// A comparison must hold for every key in its range. With none there, it is made with zeros.
fn holds(view: &View, compare: &Compare) -> Result<bool, Fault> {
    let target = CompareTarget::try_from(compare.target).ok();
    let mut verdict = None;
    view.scan(KeyRange::new(&compare.key, &compare.range_end), view.revision, |_, record| {
        let fields = match target {
            Some(CompareTarget::Value | CompareTarget::Lease) => view.row(record)?.fields,
            _ => KeyValueRef {
                create_revision: record.create_revision,
                mod_revision: record.revision.main,
                version: record.version,
                ..KeyValueRef::default()
            },
        };
        Ok(*verdict.insert(holds_for(compare, &fields)))
    })?;
    Ok(verdict.unwrap_or_else(|| {
        target != Some(CompareTarget::Value) && holds_for(compare, &KeyValueRef::default())
    }))
}

/// An operand of the wrong kind counts as zero, and unknown enum values decide as they do in etcd.
fn holds_for(compare: &Compare, fields: &KeyValueRef<'_>) -> bool {
    use {CompareTarget as Target, TargetUnion as Operand};
    let ordering = match (Target::try_from(compare.target), &compare.target_union) {
        (Ok(Target::Version), Some(Operand::Version(operand))) => fields.version.cmp(operand),
        (Ok(Target::Create), Some(Operand::CreateRevision(operand))) => fields.create_revision.cmp(operand),
        (Ok(Target::Mod), Some(Operand::ModRevision(operand))) => fields.mod_revision.cmp(operand),
        (Ok(Target::Value), Some(Operand::Value(operand))) => fields.value.cmp(operand),
        (Ok(Target::Lease), Some(Operand::Lease(operand))) => fields.lease.0.cmp(operand),
        (Ok(Target::Version), _) => fields.version.cmp(&0),
        (Ok(Target::Create), _) => fields.create_revision.cmp(&0),
        (Ok(Target::Mod), _) => fields.mod_revision.cmp(&0),
        (Ok(Target::Value), _) => fields.value.len().cmp(&0),
        (Ok(Target::Lease), _) => fields.lease.0.cmp(&0),
        (Err(_), _) => Ordering::Equal,
    };
    match CompareResult::try_from(compare.result) {
        Ok(CompareResult::Equal) => ordering.is_eq(),
        Ok(CompareResult::NotEqual) => ordering.is_ne(),
        Ok(CompareResult::Greater) => ordering.is_gt(),
        Ok(CompareResult::Less) => ordering.is_lt(),
        Err(_) => true,
    }
}
