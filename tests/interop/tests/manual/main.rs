//! Shows that the procedures of etcd's manual work when they are typed into bash, with our programs linked
//! under etcd's names.
//!
//! In a walk-through, `$ ` begins a command, `> ` continues it, `#` is a comment, and other lines are its
//! output, in which `…` stands for anything. Free ports take the place of the manual's.

use std::os::unix::fs::symlink;
use std::path::Path;

use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Port, command, peer, program, project_root};

/// The manual's ports. They are replaced in this order, so `22379` must come before `2379`.
const PORTS: [&str; 8] = ["22379", "22380", "32379", "32380", "42379", "42380", "2379", "2380"];
const END_OF_OUTPUT: &str = "\x1e";

macro_rules! walk_throughs {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            walk_through(include_str!(concat!(stringify!($name), ".txt")));
        }
    )*};
}
walk_throughs!(keys, gateway, accounts, tls, certificates, cluster, backup, quota, corruption);
walk_throughs!(versions, proxies, discovery, stateful_set, guides);

#[test]
fn the_readme_shows_only_commands_that_are_walked_through() {
    let text = std::fs::read_to_string(project_root().join("README.md")).unwrap();
    let shown =
        text.split("```sh\n").skip(1).flat_map(|block| block.lines().take_while(|line| *line != "```"));
    let without_comments = shown.map(|line| line.split(" #").next().unwrap().trim());
    let commands = Vec::from_iter(without_comments.filter(|line| *line != "cargo test"));
    assert!(!commands.is_empty(), "no commands were found in the README");
    for line in commands {
        let typed = line.replace("/var/lib/etcd", "default.etcd");
        assert!(include_str!("guides.txt").contains(&typed), "the README shows {line}");
    }
}

fn walk_through(text: &str) {
    let ports = PORTS.map(|_| Port::reserve());
    let dir = tempfile::tempdir().unwrap();
    let steps = steps(&on_ports(text, &ports));
    assert!(!steps.is_empty(), "the walk-through has no commands");
    let typed = steps.iter().map(|(command, _)| format!("{command}\nprintf '{END_OF_OUTPUT}%s\\n' $?\n"));
    let script: String = [on_ports(include_str!("prelude.sh"), &ports)].into_iter().chain(typed).collect();

    furnish(dir.path());
    let mut bash = command("timeout".as_ref());
    bash.env("PATH", format!("{}:{}", dir.path().display(), std::env::var("PATH").unwrap()))
        .env("no_proxy", "*");
    let output = bash.args(["300", "bash", "-c", &script]).current_dir(&dir).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let mut rest = &*printed;
    for (command, expected) in steps {
        let (printed, after) =
            rest.split_once(END_OF_OUTPUT).unwrap_or_else(|| panic!("$ {command}\nnever ended:\n{rest}"));
        let code;
        (code, rest) = after.split_once('\n').unwrap();
        let found = if code == "0" { printed.to_owned() } else { format!("{printed}[exit {code}]") };
        assert!(
            matches(expected.trim(), found.trim()),
            "$ {command}\n--- expected\n{expected}--- found\n{found}"
        );
    }
}

/// Replaces the manual's ports by the reserved ones. It goes through placeholders, because a reserved port
/// may itself contain the digits of one of the manual's.
fn on_ports(text: &str, ports: &[Port]) -> String {
    let mut text = text.to_owned();
    for (n, port) in PORTS.iter().enumerate() {
        text = text.replace(port, &format!("<{n}>"));
    }
    for (n, port) in ports.iter().enumerate() {
        text = text.replace(&format!("<{n}>"), &port.address().port().to_string());
    }
    text
}

/// Parses a walk-through into commands, each with its expected output.
fn steps(text: &str) -> Vec<(String, String)> {
    let mut steps = Vec::<(String, String)>::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        match (line.split_at_checked(2), steps.last_mut()) {
            (Some(("$ ", command)), _) => steps.push((command.into(), String::new())),
            (_, Some((command, _))) if line.starts_with('>') => {
                *command += &format!("\n{}", line[1..].trim_start())
            }
            (_, Some((_, output))) => *output += &format!("{line}\n"),
            (_, None) => {}
        }
    }
    steps
}

/// Whether `text` equals `pattern`, in which `…` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('…') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    (0..=text.len()).any(|skipped| text.get(skipped..).is_some_and(|text| matches(pattern, text)))
}

/// Puts the programs and certificates that the walk-throughs use into `dir`.
fn furnish(dir: &Path) {
    for name in ["etcd", "etcdctl", "etcdutl"] {
        let own = format!("r{name}");
        for name in [name, &own] {
            symlink(program(&own), dir.join(name)).unwrap();
        }
    }
    symlink(peer("3.6", "etcd"), dir.join("etcd-3.6")).unwrap();
    let authority = Credential::self_signed(&Spec::authority("ca"));
    for (name, credential) in [
        ("server", &authority.issue(&Spec::leaf("server"))),
        ("client", &authority.issue(&Spec::leaf("root"))),
        ("nameless", &authority.issue(&Spec::leaf(""))),
        ("ca", &authority),
    ] {
        std::fs::copy(&credential.cert_file, dir.join(format!("{name}.crt"))).unwrap();
        std::fs::copy(&credential.key_file, dir.join(format!("{name}.key"))).unwrap();
    }
}
