//! Certificate policies (RFC 5280, section 6.1), for a verifier that accepts any policy.
//!
//! Such a verifier need not know by which route a policy holds, so a set stands in for the RFC's tree.

use std::collections::HashSet;

use x509_parser::asn1_rs::{Oid, oid};

type Policy = Oid<'static>;

const ANY: Policy = oid!(2.5.29.32.0);

/// What one certificate says of policies. Each count is of the certificates below it that are still exempt.
#[derive(Clone, Default)]
pub struct Policies {
    pub asserted: Vec<Policy>,
    /// Pairs of an issuer's policy and the policy that stands for it in the certificates below.
    pub mappings: Vec<(Policy, Policy)>,
    /// The RFC's `requireExplicitPolicy`.
    pub required_after: Option<u32>,
    /// The RFC's `inhibitPolicyMapping`.
    pub no_mapping_after: Option<u32>,
    /// The RFC's `inhibitAnyPolicy`.
    pub no_any_after: Option<u32>,
}

/// Whether a chain meets its policy constraints. `downwards` yields the policies of each certificate below
/// the anchor, down to the leaf, and whether that certificate is self-issued.
pub fn policies_hold<'a>(mut downwards: impl DoubleEndedIterator<Item = (&'a Policies, bool)>) -> bool {
    let Some((leaf, _)) = downwards.next_back() else { return true };
    let mut expected = HashSet::from([ANY]);
    let mut until_required = u32::MAX;
    let mut until_no_mapping = u32::MAX;
    let mut until_no_any = u32::MAX;
    for (authority, is_self_issued) in downwards {
        if authority.mappings.iter().any(|(from, to)| *from == ANY || *to == ANY) {
            return false;
        }
        let valid = authority.narrow(&expected, until_no_any > 0 || is_self_issued);
        expected = authority.rename(&valid, until_no_mapping > 0);
        for (left, limit) in [
            (&mut until_required, authority.required_after),
            (&mut until_no_mapping, authority.no_mapping_after),
            (&mut until_no_any, authority.no_any_after),
        ] {
            *left = left.saturating_sub(u32::from(!is_self_issued)).min(limit.unwrap_or(u32::MAX));
        }
    }
    let is_required = until_required <= 1 || leaf.required_after == Some(0);
    !is_required || !leaf.narrow(&expected, until_no_any > 0).is_empty()
}

impl Policies {
    /// The policies that are still valid at this certificate, given those that its issuers allow.
    fn narrow(&self, expected: &HashSet<Policy>, may_say_any: bool) -> HashSet<Policy> {
        let named = self.asserted.iter().filter(|policy| **policy != ANY);
        let named = named.filter(|policy| expected.contains(*policy) || expected.contains(&ANY));
        let mut valid: HashSet<Policy> = named.cloned().collect();
        if may_say_any && self.asserted.contains(&ANY) {
            valid.extend(expected.iter().cloned());
        }
        valid
    }

    /// Applies this certificate's mappings. Where mapping is inhibited, a policy that would be mapped is
    /// dropped.
    fn rename(&self, valid: &HashSet<Policy>, may_map: bool) -> HashSet<Policy> {
        let kept = valid.iter().filter(|policy| self.mappings.iter().all(|(from, _)| from != *policy));
        let applies = |from| may_map && (valid.contains(from) || valid.contains(&ANY));
        kept.chain(self.mappings.iter().filter(|(from, _)| applies(from)).map(|(_, to)| to))
            .cloned()
            .collect()
    }
}
