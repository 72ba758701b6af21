//! Shows that retcd knows each flag that a real etcd accepts.

use std::collections::BTreeSet;

use retcd_testkit::{command, peer};

retcd_testkit::for_each_version!(every_flag_in_etcds_help_is_known);

fn every_flag_in_etcds_help_is_known(version: &str) {
    let etcd = |arg: &str| {
        let output = command(&peer(version, "etcd")).args([arg, "--version"]).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let help = etcd("--help");
    let words = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    let flags: BTreeSet<_> = words.filter(|word| word.len() > 2 && word.starts_with("--")).collect();
    assert!(flags.len() > 70, "{flags:?}");
    let is_unknown = |flag: &&str| {
        let flag = format!("{flag}=1");
        let ours = retcd_config::parse(&[flag.clone(), "--version".into()], &[]);
        // etcd's help names some flags that etcd does not have.
        ours.is_err_and(|error| error.to_string().contains("not defined"))
            && !etcd(&flag).contains("not defined")
    };
    assert_eq!(flags.into_iter().filter(is_unknown).collect::<Vec<_>>(), [""; 0]);
}
