//! PEM files are read alike however people have pasted and saved them.

use std::fs;

use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec};

use super::{admits, start};

/// Each changes the text of a file, but not what it holds.
const SPELLINGS: [fn(&str) -> String; 7] = [
    |text| each_line_of_data(text, |line| format!("  \t{line}")),
    |text| each_line_of_data(text, |line| format!("{line} \n")),
    |text| each_line_of_data(text, |line| format!("{} {}", &line[..2], &line[2..])),
    |text| each_first_line(text, "Comment: from the vault\nIssued: today\n\n"),
    |text| each_first_line(text, "Comment: no blank line follows\n"),
    |text| format!("Bag Attributes\r\n    localKeyID: 01\r\n{}", text.replace('\n', " \r\n")),
    |text| format!("{text}-----BEGIN CERTIFICATE-----\nMIIB\n"),
];

#[test]
fn a_file_that_is_laid_out_otherwise_holds_the_same() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let caller = ca.issue(&Spec::leaf("caller"));
    for spell in SPELLINGS {
        let mut member = Member::new();
        ca.equip(&mut member);
        for name in ["cert.pem", "key.pem", "trusted-ca.pem"] {
            let path = member.scratch().join(name);
            fs::write(&path, spell(&fs::read_to_string(&path).unwrap())).unwrap();
        }
        start(&mut member, &[]);
        assert!(admits(member.client_address(), Some(&caller)), "{}", spell(&ca.pem()));
    }
}

#[test]
fn an_authority_that_is_commented_out_or_indented_among_others_is_not_trusted() {
    let [ca, commented, half_commented, indented] =
        ["ca", "a", "b", "c"].map(|name| Credential::self_signed(&Spec::authority(name)));
    let with_prefix = |ca: &Credential, prefix: &str| {
        String::from_iter(ca.pem().lines().map(|line| format!("{prefix}{line}\n")))
    };
    let bundle = [
        with_prefix(&commented, "# "),
        format!("#{}", half_commented.pem()),
        with_prefix(&indented, "  "),
        ca.pem(),
    ];
    let mut member = Member::new();
    ca.equip(&mut member);
    fs::write(member.scratch().join("trusted-ca.pem"), bundle.concat()).unwrap();
    start(&mut member, &[]);
    let is_trusted =
        |ca: &Credential| admits(member.client_address(), Some(&ca.issue(&Spec::leaf("caller"))));
    assert_eq!([&ca, &commented, &half_commented, &indented].map(is_trusted), [true, false, false, false]);
}

fn each_line_of_data(text: &str, change: fn(&str) -> String) -> String {
    let lines = text.lines().map(|line| if line.starts_with("-----") { line.into() } else { change(line) });
    String::from_iter(lines.map(|line| line + "\n"))
}

fn each_first_line(text: &str, added: &str) -> String {
    let lines = text.split_inclusive('\n');
    String::from_iter(lines.flat_map(|line| [line, if line.starts_with("-----BEGIN") { added } else { "" }]))
}
