//! Shows that `retcd_bolt` and Go's bbolt give the same results for the same operations, build trees of the
//! same shape, and can each continue a file that the other wrote.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use retcd_bolt::{Db, Options, Stats};
use retcd_interop::bbolt::Library::{Go, Rust};
use retcd_interop::bbolt::{Settings, output_lines};
use retcd_testkit::{Fixture, for_seeds, peer};

const KEYS: u32 = 1500;

#[test]
fn both_give_the_same_answers_and_continue_each_others_file() {
    for_seeds(8, |rng| {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = ["first", "second"].map(|name| dir.path().join(name));
        let page_size = [1024, 1024, 4096, 16384][rng.usize(..4)];
        for round in 0..6 {
            let script = random_script(rng);
            let settings = Settings { page_size, store_freelist: rng.bool() };
            let (by_go, by_rust) = if round % 2 == 0 { (&first, &second) } else { (&second, &first) };
            let go = Go.run(by_go, settings, &script);
            let rust = Rust.run(by_rust, settings, &script);
            assert!(!go.is_empty(), "the script printed nothing");
            assert_eq!(go.len(), rust.len());
            for ((line, go), rust) in script.lines().zip(go).zip(rust) {
                assert!(go == rust, "round {round}, {line:.200}: Go says {go:.500} and we say {rust:.500}");
            }
            assert_sound(by_go);
            assert_sound(by_rust);
        }
    });
}

#[test]
fn a_new_file_has_the_same_bytes() {
    let dir = tempfile::tempdir().unwrap();
    let [go, rust] = [Go, Rust].map(|library| {
        let path = dir.path().join(format!("{library:?}"));
        library.run(&path, Settings { page_size: 4096, store_freelist: true }, "");
        fs::read(path).unwrap()
    });
    assert!(go == rust);
}

#[test]
fn the_same_puts_build_trees_of_the_same_shape() {
    for_seeds(6, |rng| {
        let dir = tempfile::tempdir().unwrap();
        let mut script = String::new();
        for _ in 0..5 {
            writeln!(script, "fill a {:02x} \nfill b 5a ", rng.u8(5..110)).unwrap();
            for _ in 0..rng.usize(..1000) {
                writeln!(script, "put a {} {}", key(rng.u32(..)), value(rng)).unwrap();
            }
            writeln!(script, "put b {} {}\ncommit", key(rng.u32(..)), value(rng)).unwrap();
        }
        let [go, rust] = [Go, Rust].map(|library| {
            let path = dir.path().join(format!("{library:?}"));
            library.run(&path, Settings { page_size: 1024, store_freelist: false }, &script);
            stats(&path)
        });
        assert_eq!(go, rust);
    });
}

#[test]
fn a_compaction_has_the_shape_of_etcds_defragmentation() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let ours = fixture.data_dir().with_file_name("compacted");
    let source = Db::open(fixture.db(), Options::default().read_only(true)).unwrap();
    source.read().compact_into(&Db::open(&ours, Options::default().create(true)).unwrap(), 0.9).unwrap();
    drop(source);
    output_lines(Command::new(peer("3.7", "etcdutl")).args(["defrag", "--data-dir"]).arg(fixture.data_dir()));
    assert_sound(&ours);
    assert_eq!(stats(&ours), stats(&fixture.db()));
}

#[test]
fn a_freelist_too_long_for_its_header_passes_both_ways() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    let settings = Settings { page_size: 1024, store_freelist: true };
    let db = Db::open(&path, Options::default().create(true).page_size(1024)).unwrap();
    for value in [vec![1; 70_000 * 1024], Vec::new()] {
        let mut tx = db.write().unwrap();
        tx.create_bucket_if_missing(b"a").unwrap().put(b"k", &value).unwrap();
        tx.commit().unwrap();
    }
    drop(db);
    assert_sound(&path);
    Go.run(&path, settings, "put a 6b 76\ncommit\n");
    assert_sound(&path);
}

fn assert_sound(path: &Path) {
    assert_eq!(output_lines(Command::new(peer("3.7", "bbolt")).arg("check").arg(path)), ["OK"]);
    assert_eq!(Db::open(path, Options::default().read_only(true)).unwrap().read().check(), []);
}

fn stats(path: &Path) -> Stats {
    Db::open(path, Options::default().read_only(true)).unwrap().read().root().stats().unwrap()
}

fn random_script(rng: &mut Rng) -> String {
    let mut script = String::from("dump\n");
    for _ in 0..40 {
        let path = ["a", "a", "a", "b", "ax", "ay", "axy"][rng.usize(..7)];
        let start = rng.u32(..KEYS);
        let count = [1, 10, 100, 1200][rng.usize(..4)];
        let name = ["78", "79"][rng.usize(..2)];
        let mut line =
            |verb, key: &str, value: &str| writeln!(script, "{verb} {path} {key} {value}").unwrap();
        match rng.u8(..16) {
            0..=2 => {
                for _ in 0..count {
                    line("put", &key(rng.u32(..KEYS)), &value(rng));
                }
            }
            3..=4 => {
                for number in start..start + count {
                    line("put", &key(number), &value(rng));
                }
            }
            5 => {
                for _ in 0..count {
                    line("delete", &key(rng.u32(..KEYS)), "");
                }
            }
            6..=8 => {
                let kept_one_in = [3, 30, 300][rng.usize(..3)];
                let doomed = (start / 2..start + count).filter(|number| number % kept_one_in != 0);
                for number in doomed {
                    line("delete", &key(number), "");
                }
            }
            9..=11 => line("create", name, ""),
            12..=13 => line(["drop", "put", "delete", "get"][rng.usize(..4)], name, "00"),
            14 => line("sequence", "", ""),
            _ => line("fill", &hex::encode([rng.u8(..120)]), ""),
        }
        line("get", &key(rng.u32(..KEYS)), "");
        line("seek", &key(rng.u32(..KEYS)), "");
        match rng.u8(..10) {
            0 => script.push_str("rollback\n"),
            1..=4 => writeln!(script, "commit\nlast {path}  ").unwrap(),
            _ => {}
        }
    }
    script + "commit\ndump\n"
}

/// Keys sort by their numbers. Some are long, so that branch pages have few children and trees grow tall.
fn key(number: u32) -> String {
    format!("{number:08x}{}", "6b".repeat([0, 5, 13, 90, 0, 300, 13][number as usize % 7]))
}

fn value(rng: &mut Rng) -> String {
    let len = if rng.u8(..50) == 0 { rng.usize(..6000) } else { rng.usize(..60) };
    hex::encode([rng.u8(..)]).repeat(len)
}
