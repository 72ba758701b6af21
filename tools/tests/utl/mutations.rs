//! Shows that no command crashes, hangs or alters its input on randomly damaged fixtures, and that what
//! `repair` writes is sound.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use retcd_testkit::{FIXTURES, Fixture, command, for_seeds, tree_contents};
use tempfile::TempDir;

use crate::{Ran, parse, utl};

/// A failed allocation aborts, and a hang ends with code 124.
const LIMITED: &str = r#"ulimit -d 1048576 && exec timeout 60 "$@""#;

/// DIR is the damaged data dir, and NEW a path that is free. Only `repair` is held to more than not crashing.
const ON_ANY_DAMAGE: [&str; 7] = [
    "check DIR",
    "report DIR --html NEW",
    "clone DIR NEW",
    "edit DIR --clear-alarms --output-dir NEW",
    "hashkv DIR",
    "export DIR",
    "diff DIR BACKUP",
];
const ON_DB_DAMAGE: [&str; 16] = [
    "snapshot status DB",
    "snapshot restore DB --skip-hash-check --data-dir NEW",
    "check DB",
    "get DB /registry/ --prefix",
    "history DB / --prefix --keys-only",
    "du DB",
    "dump db DB --limit=200",
    "dump db DB --scan --prefix=/app/locks/",
    "bolt check DB",
    "bolt inspect DB",
    "bolt stats DB",
    "bolt pages DB",
    "bolt keys DB key",
    "bolt page DB --all --format-value=redacted",
    "defrag --data-dir COPY",
    "migrate --data-dir COPY --target-version 3.6",
];
const ON_LOG_DAMAGE: [&str; 1] = ["dump wal DIR --hide-replaced"];
const ON_SNAP_DAMAGE: [&str; 1] = ["dump snap DIR"];

/// A fixture without its preallocated zeros.
struct Subject {
    fixture: Fixture,
    files: BTreeMap<PathBuf, Vec<u8>>,
    hash: String,
}

#[test]
fn no_command_crashes_hangs_or_alters_its_input() {
    let subjects = FIXTURES.map(Subject::new);
    for_seeds(20, |rng| {
        let subject = &subjects[rng.usize(..subjects.len())];
        let scratch = TempDir::new().unwrap();
        let mut files = subject.files.clone();
        let mut commands = Vec::from(ON_ANY_DAMAGE);
        let kinds: &[&str] = match rng.u8(..10) {
            0..4 => &["db"],
            4..7 => &[".wal"],
            7 => &[".snap"],
            _ => &["db", ".wal"],
        };
        for kind in kinds {
            let is_of_kind = |path: &&PathBuf| path.to_str().unwrap().ends_with(kind);
            mutate(files.get_mut(subject.files.keys().rfind(is_of_kind).unwrap()).unwrap(), rng);
            commands.extend(match *kind {
                "db" => &ON_DB_DAMAGE[..],
                ".wal" => &ON_LOG_DAMAGE,
                _ => &ON_SNAP_DAMAGE,
            });
        }
        let [dir, copy, new] = ["dir", "copy", "new"].map(|name| scratch.path().join(name));
        for root in [&dir, &copy] {
            write(root, &files);
        }
        let before = tree_contents(&dir);
        let backup = subject.fixture.backup();
        let db = dir.join("member/snap/db");
        let paths =
            BTreeMap::from([("DIR", &dir), ("COPY", &copy), ("NEW", &new), ("DB", &db), ("BACKUP", &backup)]);
        let run = |line: &str| run_limited(line, &paths);

        for line in commands {
            let ran = run(line);
            let was_written = fs::remove_dir_all(&new).or_else(|_| fs::remove_file(&new)).is_ok();
            assert_eq!(was_written, line.contains("NEW") && ran.code == Some(0), "{line}: {}", ran.err);
        }
        let backup = if rng.u8(..4) == 0 { "--backup BACKUP" } else { "" };
        let repair = run(&format!("repair DIR -wjson --accept-data-loss {backup} --output-dir NEW"));
        if repair.code == Some(0) {
            let check = run("check NEW");
            assert_eq!(check.code, Some(0), "{repair:?} {check:?}");
        }
        // With one file damaged the others hold everything, but for the last entries of the log.
        if let [kind] = kinds {
            assert_eq!(repair.code, Some(0), "{repair:?}");
            let is_whole = parse(&repair.out)["losses"].as_array().unwrap().is_empty();
            let is_same = run("hashkv NEW").out == subject.hash;
            if !(is_whole && is_same) {
                assert_eq!(*kind, ".wal", "{repair:?}");
                assert!(!is_whole || lacks_tail(&dir), "{repair:?}");
            }
        }
        assert!(tree_contents(&dir) == before);
    });
}

impl Subject {
    fn new(name: &str) -> Subject {
        let fixture = Fixture::unpack(name);
        let dir = fixture.data_dir();
        let mut files = BTreeMap::new();
        for (path, mut bytes) in tree_contents(&dir).into_iter().filter(|(path, _)| path.is_file()) {
            let Some(last) = bytes.iter().rposition(|byte| *byte != 0) else { continue };
            bytes.truncate((last + 1).next_multiple_of(4096) + 4096);
            files.insert(path.strip_prefix(&dir).unwrap().to_owned(), bytes);
        }
        Subject { hash: utl!("hashkv", dir).text(), fixture, files }
    }
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let count = if rng.bool() { 1 } else { rng.usize(2..20) };
    for _ in 0..count {
        // Half of the changes hit the start of a page, where its header is.
        let anywhere = rng.usize(..bytes.len());
        let at = if rng.bool() {
            anywhere
        } else {
            (anywhere / 4096 * 4096 + rng.usize(..96)).min(bytes.len() - 1)
        };
        let size = [8, 512, 4096][rng.usize(..3)];
        let block = at / size * size..bytes.len().min(at / size * size + size);
        match rng.u8(..20) {
            0..6 => bytes[at] ^= 1 << rng.u8(..8),
            6..11 => bytes[at] = rng.u8(..),
            11..14 => bytes[block].fill(0),
            14 => bytes[block].fill(0xff),
            15 | 16 => rng.fill(&mut bytes[block]),
            17 | 18 => {
                let from = rng.usize(..=bytes.len() - block.len()) / size * size;
                bytes.copy_within(from..from + block.len(), block.start);
            }
            _ => bytes.truncate(at + 1),
        }
    }
}

fn write(root: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) {
    for (path, bytes) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), bytes).unwrap();
    }
}

fn run_limited(line: &str, paths: &BTreeMap<&str, &PathBuf>) -> Ran {
    let program = match std::env::var_os("RETCD_PROGRAMS") {
        Some(_) => retcd_testkit::program("retcdutl"),
        None => env!("CARGO_BIN_EXE_retcdutl").into(),
    };
    let args =
        line.split_whitespace().map(|word| paths.get(word).map_or(word.as_ref(), |path| path.as_os_str()));
    let output = command("sh".as_ref()).args(["-c", LIMITED, "sh"]).arg(program).args(args).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(matches!(output.status.code(), Some(0..=2)), "{line}: {}: {err}", output.status);
    Ran { code: output.status.code(), out, err }
}

/// Whether the damage looks as if the last entries had never been written whole.
fn lacks_tail(dir: &Path) -> bool {
    let check = parse(&utl!("check", dir, "-wjson").out);
    let segment = fs::read_dir(dir.join("member/wal")).unwrap().next().unwrap().unwrap();
    let is_cut = !segment.metadata().unwrap().size().is_multiple_of(4096);
    is_cut
        || check["findings"].as_array().unwrap().iter().all(|finding| finding["severity"] == "warning")
        || check["findings"].to_string().contains("wal-torn")
}
