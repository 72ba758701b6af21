//! Shows that every command, in every output format, prints what etcdctl prints against etcd.
//!
//! Each line of a script is a shell command. The output of one that begins with `~` holds random ids,
//! times or sizes, so its numbers, its padding and its order are not compared.

use std::path::Path;
use std::sync::LazyLock;

use retcd_formats::etcdserverpb::LeaseGrantRequest;
use retcd_interop::{Client, start};
use retcd_testkit::{Member, Port, command, peer, program};

const FORMATS: &[&str] = &[
    "",
    "--hex",
    "-w json",
    "-w json --hex",
    "-wfields",
    "--write-out=fields --hex",
    "-w=protobuf",
    "-w table",
];
const SCRIPTS: [(&str, &[&str]); 6] = [
    (include_str!("scripts/keys.sh"), FORMATS),
    (include_str!("scripts/cluster.sh"), FORMATS),
    (include_str!("scripts/accounts.sh"), FORMATS),
    (include_str!("scripts/compacted.sh"), FORMATS),
    // Without a format to print in, etcdctl would leave its locks behind.
    (include_str!("scripts/holding.sh"), &["", "-w json", "-w fields", "-w protobuf"]),
    (include_str!("scripts/once.sh"), &[""]),
];
/// Every server advertises the first port, so that all get the same member id. Nothing listens on either.
static PEER_PORTS: LazyLock<[Port; 2]> = LazyLock::new(|| [Port::reserve(), Port::reserve()]);
static REAL: LazyLock<Vec<String>> =
    LazyLock::new(|| transcript(&peer("3.7", "etcdctl"), &peer("3.7", "etcd")));

#[test]
fn retcdctl_against_etcd() {
    compare(&program("retcdctl"), &peer("3.7", "etcd"));
}

#[test]
fn retcdctl_against_retcd() {
    compare(&program("retcdctl"), &program("retcd"));
}

#[test]
fn etcdctl_against_retcd() {
    compare(&peer("3.7", "etcdctl"), &program("retcd"));
}

/// What the transcripts blur is compared exactly here, on one member that is at rest.
#[test]
fn the_status_of_one_member_is_laid_out_alike() {
    let mut member = Member::new();
    start(&mut member, &program("retcd"), "3.7", &[]);
    for format in FORMATS {
        retcd_testkit::wait_until(&format!("both print the same status with {format:?}"), || {
            let [ours, real] = [program("retcdctl"), peer("3.7", "etcdctl")]
                .map(|ctl| shell(&ctl, &member, format, "ctl endpoint status"));
            (ours == real).then_some(())
        });
    }
}

fn compare(ctl: &Path, server: &Path) {
    let found = transcript(ctl, server);
    // Scripts that failed alike everywhere would compare equal too.
    for sign in [
        "SUCCESS",
        "learner",
        "alarm:NOSPACE",
        "<open ended>",
        "incumbent",
        "to/c\\n3",
        "Approximate",
        "Stddev",
    ] {
        let shows_it =
            |entry: &String| entry.split_once("=> exit status: 0").is_some_and(|(_, out)| out.contains(sign));
        assert!(found.iter().any(shows_it), "no command printed {sign}");
    }
    let differing = found.iter().zip(&*REAL).filter(|(found, real)| found != real);
    let differing: Vec<_> =
        differing.map(|(found, real)| format!("found: {found}\n real: {real}\n")).collect();
    assert!(differing.is_empty(), "{} of {} differ:\n{}", differing.len(), found.len(), differing.concat());
}

fn transcript(ctl: &Path, server: &Path) -> Vec<String> {
    let mut member = Member::new();
    let url = PEER_PORTS[0].url();
    let flags = [format!("--initial-advertise-peer-urls={url}"), format!("--initial-cluster=default={url}")];
    start(&mut member, server, "3.7", &[&flags[0], &flags[1], "--bcrypt-cost=4"]);
    let client = Client::of(&member);
    client.answer(client.lease().lease_grant(LeaseGrantRequest { id: 0x1f, ttl: 3600 }));
    let mut entries = Vec::new();
    for (script, formats) in SCRIPTS {
        for format in formats {
            for line in script.lines() {
                entries.push(format!("[{format}] {line} => {}", shell(ctl, &member, format, line)));
            }
        }
    }
    entries
}

/// Runs one line of a script, and returns its exit status and its output.
fn shell(ctl: &Path, member: &Member, format: &str, line: &str) -> String {
    let mut shell = command("sh".as_ref());
    shell
        .env("CTL", ctl)
        .env("FORMAT", format)
        .env("ETCDUTL", peer("3.7", "etcdutl"))
        .current_dir(member.scratch());
    shell
        .env("ETCDCTL_ENDPOINTS", member.client_url())
        .env("PEER_URL", PEER_PORTS[0].url())
        .env("SPARE_URL", PEER_PORTS[1].url());
    let script = [include_str!("scripts/prelude.sh"), line.trim_start_matches('~')].concat();
    let output = shell.args(["-c", &script]).output().unwrap();
    assert!(!matches!(output.status.code(), Some(124..=127)), "{line}: {output:?}");
    let text = if !line.starts_with('~') {
        output.stdout.escape_ascii().to_string()
    } else if format.contains("protobuf") {
        format!("printed: {}", !output.stdout.is_empty())
    } else {
        blurred(&String::from_utf8_lossy(&output.stdout))
    };
    // Go's protobuf library doubles the spaces in its text form at random, so that nobody relies on them.
    format!(
        "{}: {}",
        output.status,
        text.replace(&member.client_address().to_string(), "ENDPOINT").replace("  alarm:", " alarm:")
    )
}

/// Removes what differs between runs: numbers, units of size, padding and order.
fn blurred(text: &str) -> String {
    let blur = |line: &str| {
        let mut rest = line;
        let mut kept = String::new();
        while let Some(first) = rest.chars().next() {
            let len = rest.find(|c: char| !(c.is_alphanumeric() || ".+=-".contains(c))).unwrap_or(rest.len());
            let (word, after) = rest.split_at(len.max(first.len_utf8()));
            match word {
                " " | "─" => {}
                "kB" | "MB" => kept.push('B'),
                _ if word.contains(|c: char| c.is_ascii_digit()) => kept.push('#'),
                _ => kept.push_str(word),
            }
            rest = after;
        }
        kept
    };
    // Members come in the order of their ids, also within a line.
    let pieces = text.lines().flat_map(|line| line.split([',', '{', '}', '[', ']', '"']));
    let mut pieces: Vec<_> = pieces.map(blur).filter(|piece| !piece.is_empty()).collect();
    pieces.sort();
    pieces.join(" ")
}
