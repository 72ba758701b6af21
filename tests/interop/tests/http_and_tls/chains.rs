//! Shows that etcd and retcd give the same verdict on random certificate chains that have name or policy
//! constraints.

use fastrand::Rng;
use retcd_testkit::tls::{Credential, Spec, der, sequence};
use retcd_testkit::{Member, for_seeds, program};

use crate::like_etcd::admits;
use crate::like_etcd::constraints::{
    ANY_POLICY, Extension, mapping, name_constraints, no_any_policy_after, policies, policy_constraints,
};

const POLICIES: [&str; 3] = ["1.2.3.1", "1.2.3.2", ANY_POLICY];
const SUBTREES: [&str; 12] = [
    "dns test",
    "dns a.test",
    "dns .a.test",
    "dns B.a.test",
    "dns ",
    "ip 10.0.0.0/255.0.0.0",
    "ip 10.1.0.0/255.255.0.0",
    "ip ::/::",
    "mail a.test",
    "mail ops@b.a.test",
    "uri a.test",
    "uri .a.test",
];
const NAMES: [&str; 13] = [
    "a.test",
    "b.A.test",
    "ba.test",
    "*.a.test",
    "other.example",
    "10.1.0.1",
    "10.2.0.1",
    "fd00::1",
    "ops@a.test",
    "ops@b.a.test",
    "spiffe://a.test/x",
    "https://b.a.test:8443",
    "urn:x",
];
/// Unusual subject alternative names, each with the DER tag of its kind.
const ODD_NAMES: [(u8, &str); 7] = [
    (0x82, "*.a.test"),
    (0x82, "web.other"),
    (0x81, r#""ops"@b.a.test"#),
    (0x81, r"o\ps@c.other"),
    (0x86, "spiffe://*.test/x"),
    (0x86, "https://u%20:p@other:8443/a%20b?q#f"),
    (0x86, "x://other"),
];

/// Returns an authority, and the two members, which both trust it.
fn start_etcd_and_retcd() -> (Credential, [Member; 2]) {
    let root = Credential::self_signed(&Spec::authority("0"));
    let mut members = [Member::new(), Member::new()];
    for (member, program) in members.iter_mut().zip([crate::server(), program("retcd")]) {
        root.equip(member);
        member.start(&program, &[]);
    }
    (root, members)
}

#[test]
fn random_chains_get_the_same_verdicts() {
    let (root, members) = start_etcd_and_retcd();
    for_seeds(4, |rng| {
        let mut admitted = 0;
        for _ in 0..100 {
            let is_about_names = rng.bool();
            let depth = rng.u8(1..5);
            let mut caller = root.clone();
            let mut said = Vec::new();
            for level in 0..=depth {
                // Sometimes named like its issuer, which changes how policies count.
                let name = rng.u8(..3).to_string();
                let mut spec = if level < depth { Spec::authority(&name) } else { Spec::leaf(&name) };
                let has_names = is_about_names && (level == depth || rng.u8(..4) == 0);
                spec.names = if has_names { some(rng, &NAMES) } else { Vec::new() };
                spec.critical = if is_about_names { on_names(rng) } else { on_policies(rng) };
                caller = caller.issue(&spec);
                said.push((name, spec.names, spec.critical));
            }
            let [etcd, retcd] = members.each_ref().map(|it| admits(it.client_address(), Some(&caller)));
            assert_eq!(etcd, retcd, "{said:x?}");
            admitted += usize::from(etcd);
        }
        assert!((20..90).contains(&admitted), "{admitted} of 100 were admitted, which tests too little");
    });
}

/// The authority signs whatever the mutation has left, so only the rules can refuse it.
#[test]
fn no_mutated_name_or_constraint_passes_that_etcd_refuses() {
    let (root, members) = start_etcd_and_retcd();
    for_seeds(4, |rng| {
        let mut admitted = 0;
        for _ in 0..150 {
            let mut constraints = name_constraints(&[], &some(rng, &SUBTREES));
            let (tag, name) = *rng.choice(&ODD_NAMES).unwrap();
            let mut names = sequence(&[der(tag, name.as_bytes())]);
            let mutated = if rng.u8(..3) == 0 { &mut constraints.1 } else { &mut names };
            for _ in 0..rng.u8(..3) {
                let at = rng.usize(..mutated.len());
                mutated[at] = match rng.u8(..4) {
                    0 => mutated[at] ^ 1 << rng.u8(..8),
                    _ => *rng.choice(br##""\@.*:/%[] #?"##).unwrap(),
                };
            }
            let said = format!("{} under {}", names.escape_ascii(), constraints.1.escape_ascii());
            let middle = root.issue(&Spec { critical: vec![constraints], ..Spec::authority("1") });
            let leaf = Spec { names: Vec::new(), optional: vec![("2.5.29.17", names)], ..Spec::leaf("2") };
            let caller = middle.issue(&leaf);
            let [etcd, retcd] = members.each_ref().map(|it| admits(it.client_address(), Some(&caller)));
            assert!(etcd || !retcd, "{said}");
            admitted += usize::from(retcd);
        }
        assert!((20..130).contains(&admitted), "{admitted} of 150 were admitted, which tests too little");
    });
}

fn some(rng: &mut Rng, all: &[&'static str]) -> Vec<&'static str> {
    let count = rng.usize(1..3);
    rng.choose_multiple(all.iter().copied(), count)
}

fn on_names(rng: &mut Rng) -> Vec<Extension> {
    let one = some(rng, &SUBTREES);
    let other = some(rng, &SUBTREES);
    match rng.u8(..5) {
        0 => vec![name_constraints(&one, &[])],
        1 => vec![name_constraints(&[], &one)],
        2 => vec![name_constraints(&one, &other)],
        _ => Vec::new(),
    }
}

fn on_policies(rng: &mut Rng) -> Vec<Extension> {
    let from = rng.usize(..2);
    let required_after = rng.u8(..3);
    let no_mapping_after = rng.bool().then(|| rng.u8(..2));
    let all = [
        (9, policies(&some(rng, &POLICIES))),
        (3, mapping(POLICIES[from], POLICIES[1 - from])),
        (4, policy_constraints(Some(required_after), no_mapping_after)),
        (2, no_any_policy_after(rng.u8(..2))),
    ];
    let mut chosen = Vec::new();
    for (chance_in_ten, extension) in all {
        if rng.u8(..10) < chance_in_ten {
            chosen.push(extension);
        }
    }
    chosen
}
