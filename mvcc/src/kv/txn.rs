//! Transactions run in two steps. The plan evaluates the comparisons and checks the chosen operations, and
//! may be refused. The execution cannot be refused, so a transaction is never applied in part.

use std::cmp::Ordering;

use retcd_formats::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, RangeRequest, RequestOp, TxnRequest};
use retcd_formats::{KeyRange, KeyValueRef, Refusal, Revision, wire};

use super::answer::OutlineBuilder;
use super::{HeaderFields, WriteAnswer};
use crate::{Lessor, Result, Store, StoreFault, View};

/// The field numbers of a `TxnResponse`.
const SUCCEEDED: u32 = 2;
const RESPONSES: u32 = 3;
/// The field numbers of a `ResponseOp`.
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

/// Whether a transaction can be answered from a view. One that has a nested transaction never can.
pub fn is_read_only(request: &TxnRequest) -> bool {
    all_ranges(request, |_| true)
}

pub fn is_serializable(request: &TxnRequest) -> bool {
    all_ranges(request, |range| range.serializable)
}

/// Whether a top-level range of the transaction names a revision, which may be compacted or in the future.
pub fn reads_history(request: &TxnRequest) -> bool {
    ranges_of(request).any(|range| range.revision != 0)
}

/// The ranges in both branches of a transaction, but not those in nested transactions.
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
    pub fn new(view: &View, request: &'a TxnRequest) -> Result<TxnPlan<'a>, StoreFault> {
        let mut succeeded = true;
        for compare in &request.compare {
            if !holds(view, compare)? {
                succeeded = false;
                break;
            }
        }
        let ops = if succeeded { &request.success } else { &request.failure };
        let mut nested = Vec::new();
        for op in ops {
            if let Some(Request::RequestTxn(txn)) = &op.request {
                nested.push(TxnPlan::new(view, txn)?);
            }
        }
        Ok(TxnPlan { succeeded, ops, nested })
    }

    /// Refuses the plan if one of its operations would fail. Top-level ranges are checked only if
    /// `with_ranges` is set. Ranges in nested transactions always are.
    pub fn check(&self, view: &View, leases: &Lessor, with_ranges: bool) -> Result<(), Refusal> {
        let mut nested = self.nested.iter();
        for op in self.ops {
            match &op.request {
                Some(Request::RequestRange(range)) if with_ranges => {
                    check_revision(view, Revision(range.revision))?
                }
                Some(Request::RequestPut(put)) => view.check_put(put, leases)?,
                Some(Request::RequestTxn(_)) => {
                    let plan = nested.next().expect("a plan for each nested transaction");
                    let with_nested_ranges = true;
                    plan.check(view, leases, with_nested_ranges)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Checks the revision of a range in a transaction. Unlike a plain Range, it treats a negative revision as an
/// old one.
fn check_revision(view: &View, revision: Revision) -> Result<(), Refusal> {
    if revision != Revision::CURRENT && revision < view.compacted {
        return Err(Refusal::Compacted);
    }
    view.resolve(revision)?;
    Ok(())
}

impl View {
    /// Appends the `TxnResponse` of a transaction that [`is_read_only`].
    pub fn txn(&self, request: &TxnRequest, header_fields: HeaderFields, out: &mut Vec<u8>) -> Result<()> {
        let plan = TxnPlan::new(self, request)?;
        header_fields.put_header(self.revision, out);
        wire::put_int(out, SUCCEEDED, plan.succeeded.into());
        for op in plan.ops {
            if let Some(Request::RequestRange(range)) = &op.request {
                check_revision(self, Revision(range.revision))?;
                wire::put_nested(out, RESPONSES, |out| {
                    wire::put_nested(out, RANGE, |out| self.range(range, HeaderFields::default(), out))
                })?;
            }
        }
        Ok(())
    }
}

impl Store {
    /// Executes a plan that has passed [`TxnPlan::check`], and answers with a `TxnResponse`. If
    /// `header_fields` is given, that check must have included the ranges.
    pub fn txn(&mut self, plan: &TxnPlan<'_>, header_fields: Option<HeaderFields>) -> Result<WriteAnswer> {
        self.counters.txns += 1;
        let mut answer = OutlineBuilder::new(header_fields);
        self.execute(plan, &mut answer)?;
        Ok(self.end_with(answer))
    }

    fn execute(&mut self, plan: &TxnPlan<'_>, answer: &mut OutlineBuilder) -> Result<(), StoreFault> {
        answer.int(SUCCEEDED, plan.succeeded.into());
        let mut nested = plan.nested.iter();
        for request in plan.ops.iter().filter_map(|op| op.request.as_ref()) {
            answer.nested(RESPONSES, |answer| match request {
                Request::RequestRange(range) => answer.nested(RANGE, |answer| {
                    let now = self.read_point();
                    answer.inner_header(now.revision());
                    let point = if range.revision > 0 { Revision(range.revision).into() } else { now };
                    answer.range(range, point);
                    Ok(())
                }),
                Request::RequestPut(put) => answer.nested(PUT, |answer| {
                    answer.inner_header(self.txn_revision());
                    self.put_in_txn(put, answer)
                }),
                Request::RequestDeleteRange(delete) => {
                    let needs_header = true;
                    answer.nested(DELETE_RANGE, |answer| self.delete_in_txn(delete, answer, needs_header))
                }
                Request::RequestTxn(_) => answer.nested(TXN, |answer| {
                    answer.inner_header(Revision::ZERO);
                    let plan = nested.next().expect("a plan for each nested transaction");
                    self.execute(plan, answer)
                }),
            })?;
        }
        Ok(())
    }
}

/// Whether a comparison holds for every key in its range. If the range is empty, a comparison of values
/// fails, and any other is made against zero.
fn holds(view: &View, compare: &Compare) -> Result<bool, StoreFault> {
    let target = CompareTarget::try_from(compare.target).ok();
    let mut last_result = None;
    view.scan(KeyRange::new(&compare.key, &compare.range_end), view.revision, |key, record| {
        let fields = if needs_rows(compare) {
            view.row(key, record)?.fields
        } else {
            KeyValueRef {
                create_revision: record.create_revision,
                mod_revision: record.revision.main,
                version: record.version,
                ..KeyValueRef::default()
            }
        };
        let holds_for_key = holds_for(compare, &fields);
        last_result = Some(holds_for_key);
        Ok(holds_for_key)
    })?;
    Ok(match last_result {
        Some(result) => result,
        None => target != Some(CompareTarget::Value) && holds_for(compare, &KeyValueRef::default()),
    })
}

/// Whether a comparison is of a field that the index does not have.
pub(super) fn needs_rows(compare: &Compare) -> bool {
    matches!(CompareTarget::try_from(compare.target), Ok(CompareTarget::Value | CompareTarget::Lease))
}

/// An operand of the wrong kind counts as zero, and unknown enum values decide as they do in etcd.
fn holds_for(compare: &Compare, fields: &KeyValueRef<'_>) -> bool {
    use {CompareTarget as Target, TargetUnion as Operand};
    let ordering = match (Target::try_from(compare.target), &compare.target_union) {
        (Ok(Target::Version), Some(Operand::Version(operand))) => fields.version.cmp(operand),
        (Ok(Target::Create), Some(Operand::CreateRevision(operand))) => fields.create_revision.0.cmp(operand),
        (Ok(Target::Mod), Some(Operand::ModRevision(operand))) => fields.mod_revision.0.cmp(operand),
        (Ok(Target::Value), Some(Operand::Value(operand))) => fields.value.cmp(operand),
        (Ok(Target::Lease), Some(Operand::Lease(operand))) => fields.lease.0.cmp(operand),
        (Ok(Target::Version), _) => fields.version.cmp(&0),
        (Ok(Target::Create), _) => fields.create_revision.0.cmp(&0),
        (Ok(Target::Mod), _) => fields.mod_revision.0.cmp(&0),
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
