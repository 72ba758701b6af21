//! Runs `retcdutl` on data dirs that real etcd wrote, and compares its output with what that etcd answered.

mod backups;
mod check;
mod checksums;
mod diff;
mod dump;
mod false_comfort;
mod in_place;
mod keys;
mod mutations;
mod rewrite;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use retcd_formats::Dialect;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::raftpb::EntryType;
use serde_json::Value;

/// Runs the program. Arguments may be texts or paths.
#[macro_export]
macro_rules! utl {
    ($($arg:expr),* $(,)?) => { $crate::Ran::with(&[$(std::ffi::OsStr::new(&$arg)),*]) };
}

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Ran {
    fn with(args: &[&OsStr]) -> Ran {
        let output =
            retcd_testkit::command(env!("CARGO_BIN_EXE_retcdutl").as_ref()).args(args).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran { code: output.status.code(), out: text(output.stdout), err: text(output.stderr) }
    }

    /// Asserts success with nothing on standard error, and returns the output.
    #[track_caller]
    fn text(self) -> String {
        assert_eq!((self.code, &*self.err), (Some(0), ""));
        self.out
    }

    #[track_caller]
    fn json(self) -> Value {
        parse(&self.text())
    }

    #[track_caller]
    fn lines(&self) -> Vec<Value> {
        self.out.lines().map(parse).collect()
    }

    /// Asserts the exit code, and that standard error contains `remark`.
    #[track_caller]
    fn ends(self, code: i32, remark: &str) -> Ran {
        assert!(self.code == Some(code) && self.err.contains(remark), "not {code} with {remark:?}: {self:?}");
        self
    }
}

#[track_caller]
fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

/// Appends an entry to the log in `dir`, without committing it.
fn append_to_log(dir: &Path, request: LoggedRequest) {
    let scan = retcd_wal::Scan::read_locked(Arc::new(retcd_disk::OsDisk), dir).unwrap();
    let log = scan.log_after(scan.snapshots().last().unwrap()).unwrap();
    let term = scan.hard_state().raft_term();
    let index = log.last_index() + 1;
    let entry = Dialect::Google.entry(EntryType::EntryNormal, term, index, request.encode_to_vec().into());
    let mut wal = scan.resume(log, Default::default()).unwrap();
    wal.append(&[entry], None).unwrap();
    wal.sync().unwrap();
}
