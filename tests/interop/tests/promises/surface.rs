//! The programs' commands, flags and JSON fields, one to a line.

use std::collections::BTreeSet;

use retcd_interop::output_of;
use retcd_testkit::{Fixture, Member, command, program};
use serde_json::Value;

use crate::{VERSION, shell};

/// retcdctl's other commands are held to etcdctl's output by the transcript.
const ONLINE: [&str; 6] =
    ["get leased", "member list", "endpoint status", "endpoint health", "alarm list", "doctor"];
const OFFLINE: [&str; 19] = [
    "version",
    "snapshot status backup.db",
    "snapshot restore backup.db",
    "hashkv data",
    "check data",
    "get data leased",
    "history data leased",
    "export data",
    "diff data backup.db",
    "du data",
    "dump db data",
    "dump wal data",
    "dump snap data",
    "bolt info backup.db",
    "bolt stats backup.db",
    "repair data --output-dir repaired",
    "edit data --clear-alarms --output-dir edited",
    "clone data cloned",
    "defrag --data-dir data",
];

pub fn of_now() -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for name in
        ["retcd", "retcd gateway", "retcd grpc-proxy", "retcd discovery-service", "retcdctl", "retcdutl"]
    {
        add_help(name, &mut lines);
    }
    let fixture = Fixture::unpack(&format!("retcd-{VERSION}"));
    let mut member = Member::on(fixture.data_dir());
    member.start(&program("retcd"), &[]);
    ONLINE.iter().for_each(|line| add_json(&member, &format!("retcdctl {line}"), &mut lines));
    member.stop();
    OFFLINE.iter().for_each(|line| add_json(&member, &format!("retcdutl {line}"), &mut lines));
    lines
}

fn add_help(words: &str, lines: &mut BTreeSet<String>) {
    let (name, arguments) = words.split_once(' ').unwrap_or((words, ""));
    let help = output_of(command(&program(name)).args(arguments.split_whitespace()).arg("--help"));
    let flags = help.lines().filter(|line| line.starts_with("  ") && line.trim_start().starts_with('-'));
    let flags = flags.flat_map(|line| {
        line.trim_start().split([' ', ',', '[']).take(3).filter(|word| word.starts_with('-'))
    });
    // Those that the command above has too are not repeated.
    let is_inherited = |flag: &str| lines.contains(&format!("{name}: {flag}")) && name != "retcd";
    let own = Vec::from_iter(
        flags.filter(|flag| words == name || !is_inherited(flag)).map(|flag| format!("{words}: {flag}")),
    );
    lines.extend(own.into_iter().chain([words.to_owned()]));
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    for command in
        commands.filter_map(|line| line.split_whitespace().next()).filter(|command| *command != "help")
    {
        add_help(&format!("{words} {command}"), lines);
    }
}

fn add_json(member: &Member, line: &str, lines: &mut BTreeSet<String>) {
    // Some say with 1 that they have found something.
    let printed = shell(member, &format!("${line} -w json || [ $? = 1 ]"));
    assert!(!printed.is_empty(), "{line} printed nothing");
    for value in serde_json::Deserializer::from_str(&printed).into_iter::<Value>() {
        add_fields(&format!("{line}: "), &value.unwrap(), lines);
    }
}

fn add_fields(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(fields) => {
            return fields
                .iter()
                .for_each(|(name, field)| add_fields(&format!("{path}.{name}"), field, lines));
        }
        Value::Array(items) => {
            return items.iter().for_each(|item| add_fields(&format!("{path}[]"), item, lines));
        }
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    lines.insert(format!("{path} {kind}"));
}
