//! The name and policy constraints of an authority bind the certificates below it.

use std::fs;

use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec, der, oid, sequence};

use super::{admits, flag, start};

pub type Extension = (&'static str, Vec<u8>);

pub const ANY_POLICY: &str = "2.5.29.32.0";

/// Each subtree is a kind, a space and a name. An address has its mask after a slash.
pub fn name_constraints(permitted: &[&str], excluded: &[&str]) -> Extension {
    let octets = |address: &str| match address.parse().unwrap() {
        std::net::IpAddr::V4(v4) => v4.octets().to_vec(),
        std::net::IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let subtree = |text: &&str| match text.split_once(' ').unwrap() {
        ("mail", name) => der(0x30, &der(0x81, name.as_bytes())),
        ("dns", name) => der(0x30, &der(0x82, name.as_bytes())),
        ("uri", name) => der(0x30, &der(0x86, name.as_bytes())),
        ("ip", network) => der(0x30, &der(0x87, &Vec::from_iter(network.split('/').flat_map(octets)))),
        (_, id) => der(0x30, &der(0x88, &oid(id)[2..])),
    };
    let lists = [(0xa0, permitted), (0xa1, excluded)].into_iter().filter(|(_, list)| !list.is_empty());
    let lists = lists.map(|(tag, list)| der(tag, &Vec::from_iter(list.iter().flat_map(subtree))));
    ("2.5.29.30", sequence(&Vec::from_iter(lists)))
}

pub fn policies(ids: &[&str]) -> Extension {
    ("2.5.29.32", sequence(&Vec::from_iter(ids.iter().map(|id| sequence(&[oid(id)])))))
}

pub fn mapping(from: &str, to: &str) -> Extension {
    ("2.5.29.33", sequence(&[sequence(&[oid(from), oid(to)])]))
}

/// After how many certificates a policy is required, and after how many none may be mapped.
pub fn policy_constraints(required_after: Option<u8>, no_mapping_after: Option<u8>) -> Extension {
    let fields = [(0x80, required_after), (0x81, no_mapping_after)];
    ("2.5.29.36", sequence(&Vec::from_iter(fields.iter().filter_map(|&(tag, n)| Some(der(tag, &[n?]))))))
}

pub fn no_any_policy_after(count: u8) -> Extension {
    ("2.5.29.54", der(2, &[count]))
}

fn trusting_a_root() -> (Credential, Member) {
    let root = Credential::self_signed(&Spec::authority("root"));
    let mut member = Member::new();
    root.equip(&mut member);
    start(&mut member, &[]);
    (root, member)
}

#[test]
fn names_must_lie_within_their_authoritys_constraints() {
    let (root, member) = trusting_a_root();
    let passes = |permitted: &[&str], excluded: &[&str], name: &'static str| {
        let critical = vec![name_constraints(permitted, excluded)];
        let middle = root.issue(&Spec { critical, ..Spec::authority("middle") });
        admits(member.client_address(), Some(&middle.issue(&Spec { names: vec![name], ..Spec::leaf("a") })))
    };
    let cases: [(&str, &[&str], &[&str]); 7] = [
        ("dns in.test", &["in.test", "A.b.IN.test", "*.in.test"], &["within.test", "test", "in.test.org"]),
        ("dns .in.test", &["a.in.test"], &["in.test"]),
        ("ip 10.1.0.0/255.255.0.0", &["10.1.2.3"], &["10.2.0.1", "fd00::1"]),
        ("ip fd00::/ff00::", &["fd12::1"], &["fc00::1", "253.0.0.1"]),
        ("mail ops@in.test", &["ops@IN.test"], &["OPS@in.test", "ops@a.in.test"]),
        ("mail in.test", &["ops@in.test"], &["in.test@out.test"]),
        (
            "uri in.test",
            &["spiffe://in.test/a", "https://u@in.test:1/"],
            &["https://in.test@out.test/in.test"],
        ),
    ];
    for (tree, inside, outside) in cases {
        for (name, is_inside) in
            inside.iter().map(|it| (it, true)).chain(outside.iter().map(|it| (it, false)))
        {
            let verdicts = [passes(&[tree], &[], name), passes(&[], &[tree], name)];
            assert_eq!(verdicts, [is_inside, !is_inside], "{name} under {tree}");
        }
    }
    assert!(passes(&["dns in.test"], &[], "10.0.0.1"), "each kind of name has its own subtrees");
    assert!(!passes(&["dns in.test"], &["dns db.in.test"], "db.in.test"));
    assert!(passes(&["ip 10.0.0.0/255.0.0.0"], &[], ""), "cfssl writes an empty name for an empty host");
    for evasive in ["*.in.test", "db.in.test.", "urn:db", "https://10.0.0.1/"] {
        assert!(!passes(&[], &["dns db.in.test"], evasive), "{evasive}");
    }
    for (excluded, evasive) in [
        ("mail ops@in.test", r#""ops"@in.test"#),
        ("mail ops@in.test", r"o\ps@in.test"),
        (r#"mail "ops"@in.test"#, "ops@in.test"),
        ("mail db.in.test", "ops@*.in.test"),
        ("mail out.test", "o ps@in.test"),
        ("uri db.in.test", "spiffe://*.in.test/a"),
        ("uri db.in.test", "https://db.in.test:port/"),
        ("uri db.in.test", r"https://db.in.test\@out.test/"),
        ("uri 10.0.0.1", "https://in.test/"),
        ("ip 10.0.0.0/255.0.255.0", "11.0.0.1"),
    ] {
        assert!(!passes(&[], &[excluded], evasive), "{evasive} under {excluded}");
    }
    assert!(passes(&["mail ops@in.test"], &[], r#""ops"@in.test"#));
}

#[test]
fn a_roots_constraints_bind_all_below_it_and_unknown_ones_count_if_critical() {
    let inside = name_constraints(&["dns in.test"], &[]);
    let unknown = name_constraints(&["id 1.2.3.4"], &[]);
    let named = |name, spec: Spec| Spec { names: vec![name], ..spec };
    let roots = [
        named("out.test", Spec { optional: vec![inside], ..Spec::authority("narrow") }),
        Spec { optional: vec![unknown.clone()], ..Spec::authority("lenient") },
        Spec { critical: vec![unknown], ..Spec::authority("strict") },
    ];
    let roots = roots.map(|spec| Credential::self_signed(&spec));
    let mut member = Member::new();
    let [narrow, lenient, strict] = &roots;
    lenient.equip(&mut member);
    let bundle = member.scratch().join("bundle.pem");
    fs::write(&bundle, String::from_iter(roots.iter().map(Credential::pem))).unwrap();
    start(&mut member, &[&flag("trusted-ca-file", &bundle)]);
    let passes = |root: &Credential, [middle, leaf]: [&'static str; 2]| {
        let caller =
            root.issue(&named(middle, Spec::authority("middle"))).issue(&named(leaf, Spec::leaf("a")));
        admits(member.client_address(), Some(&caller))
    };
    assert!(passes(narrow, ["in.test", "in.test"]));
    assert!(!passes(narrow, ["in.test", "out.test"]) && !passes(narrow, ["out.test", "in.test"]));
    assert!(passes(lenient, ["in.test", "in.test"]) && !passes(strict, ["in.test", "in.test"]));
}

#[test]
fn an_odd_list_of_constraints_is_never_half_read() {
    let (root, member) = trusting_a_root();
    let passes = |permitted: &[Vec<u8>], excluded: &[Vec<u8>], name| {
        let lists = sequence(&[der(0xa0, &permitted.concat()), der(0xa1, &excluded.concat())]);
        let middle = root.issue(&Spec { critical: vec![("2.5.29.30", lists)], ..Spec::authority("middle") });
        admits(member.client_address(), Some(&middle.issue(&Spec { names: vec![name], ..Spec::leaf("a") })))
    };
    let tree = |tag, name: &str| der(0x30, &der(tag, name.as_bytes()));
    assert!(!passes(&[tree(0x82, "test")], &[tree(0x82, "db.test"), tree(12, "no name")], "db.test"));
    assert_eq!(
        ["db.test", "web.test"].map(|name| passes(&[], &[tree(0x82, "db.test")], name)),
        [false, true]
    );
}

#[test]
fn a_required_policy_must_hold_down_to_the_leaf() {
    let (root, member) = trusting_a_root();
    let passes = |authorities: &[&[Extension]], of_leaf: &[&str]| {
        let issuer = authorities.iter().enumerate().fold(root.clone(), |issuer, (depth, extensions)| {
            issuer
                .issue(&Spec { critical: extensions.to_vec(), ..Spec::authority(&format!("middle {depth}")) })
        });
        let optional = Vec::from_iter((!of_leaf.is_empty()).then(|| policies(of_leaf)));
        admits(member.client_address(), Some(&issuer.issue(&Spec { optional, ..Spec::leaf("a") })))
    };
    let a = "1.2.3.1";
    let b = "1.2.3.2";
    let after = |count| policy_constraints(Some(count), None);
    let demanding = [policies(&[a]), after(0)];
    assert!(passes(&[&[policies(&[a])]], &[b]), "unless one is required, policies do not matter");
    assert!(passes(&[&demanding], &[a]) && passes(&[&demanding], &[ANY_POLICY]));
    assert!(!passes(&[&demanding], &[b]) && !passes(&[&demanding], &[]) && !passes(&[&demanding, &[]], &[a]));
    assert!(passes(&[&[after(2)]], &[]) && !passes(&[&[after(2)], &[]], &[]));
    let renaming = [policies(&[a]), mapping(a, b)];
    assert!(passes(&[&demanding, &renaming], &[b]) && !passes(&[&demanding, &renaming], &[a]));
    assert!(!passes(&[&[policies(&[a]), policy_constraints(Some(0), Some(0))], &renaming], &[b]));
    assert!(!passes(&[&[policies(&[a]), after(0), no_any_policy_after(0)]], &[ANY_POLICY]));
}
