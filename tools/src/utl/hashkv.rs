//! The `hashkv` command, which computes from a member's files or a backup the hash that the HashKV call would
//! give.

use std::path::PathBuf;

use clap::Args;
use retcd_config::parse_integer;
use retcd_formats::Revision;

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
        let wanted = Revision(self.rev);
        let revision = if wanted < Revision::ZERO { wanted } else { resolve(&offline_store, wanted)? };
        let passes = if offline_store.compacted() < Revision::ZERO { 1 } else { 2 };
        let hash =
            with_progress("Hashing", offline_store.reader().size_bytes().saturating_mul(passes), || {
                offline_store.hash_kv(revision)
            })?;
        out.figures(&[
            Figure::new(["HASH", "Hash", "hash"], hash.hash),
            Figure::new(["HASH REVISION", "Hash revision", "hashRevision"], hash.revision.0),
            Figure::new(["COMPACT REVISION", "Compact revision", "compactRevision"], hash.compact_revision.0),
        ])
    }
}
