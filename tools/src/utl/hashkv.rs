//! The `hashkv` command, which computes from a member's files or a backup the hash that the HashKV call would
//! give.

use std::path::PathBuf;

use clap::Args;
use retcd_config::parse_integer;

use super::Globals;
use super::input::{InputPath, resolve};
use super::output::{Figure, Output};
use super::progress::with_progress;
use crate::Result;

/// Prints the hash of the keys' history, as `etcdctl endpoint hashkv` would
#[derive(Args)]
pub(super) struct HashKv {
    /// A db or a backup; or a data dir, whose log then counts too
    path: PathBuf,
    /// Hash up to this revision, instead of the last
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    rev: i64,
}

impl HashKv {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        let offline_store =
            InputPath::recognise(&self.path, globals.wal_dir.as_deref())?.read()?.offline_store;
        // etcd hashes no row at all for a negative revision.
        let revision = if self.rev < 0 { self.rev } else { resolve(&offline_store, self.rev)? };
        let passes = if offline_store.compacted() < 0 { 1 } else { 2 };
        let hash =
            with_progress("Hashing", offline_store.reader().size_bytes().saturating_mul(passes), || {
                offline_store.hash_kv(revision)
            })?;
        out.figures(&[
            Figure::new(["HASH", "Hash", "hash"], hash.hash),
            Figure::new(["HASH REVISION", "Hash revision", "hashRevision"], hash.revision),
            Figure::new(["COMPACT REVISION", "Compact revision", "compactRevision"], hash.compact_revision),
        ])
    }
}
