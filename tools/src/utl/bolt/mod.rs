//! The `bolt` commands: the inspection commands of the `bbolt` program, with its output, for any bbolt file.
//! They take no lock and write nothing.

mod buckets;
mod encoding;
mod pages;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use retcd_bolt::ReadTx;

use self::encoding::{Encoding, KeyEncoding};
use super::Globals;
use super::input::InputPath;
use super::output::Output;
use crate::Result;
use crate::value::Record;

/// Inspects any bbolt file, as the bbolt program does, but without a lock
#[derive(Subcommand)]
pub(super) enum Bolt {
    /// Prints the page size
    Info(DbPathArg),
    /// Checks the structure of the whole file
    Check(DbPathArg),
    /// Lists the top-level buckets
    Buckets(DbPathArg),
    /// Prints the tree of buckets, with their numbers of keys
    Inspect(DbPathArg),
    /// Sums up the pages and keys of the top-level buckets
    Stats {
        #[command(flatten)]
        file: DbPathArg,
        /// Only the buckets whose names begin with this
        prefix: Option<OsString>,
    },
    /// Lists the keys of a bucket
    Keys {
        #[command(flatten)]
        file: DbPathArg,
        /// The names that lead to it
        #[arg(required = true)]
        buckets: Vec<OsString>,
        #[arg(short, long, default_value = "auto")]
        format: Encoding,
    },
    /// Prints one value
    Get {
        #[command(flatten)]
        file: DbPathArg,
        /// The names that lead to a bucket, then the key
        #[arg(required = true, num_args = 2..)]
        names: Vec<OsString>,
        #[arg(long, default_value = "auto")]
        format: Encoding,
        /// How the key is given
        #[arg(long, default_value = "ascii-encoded")]
        parse_format: KeyEncoding,
    },
    /// Lists every page with its type
    Pages(DbPathArg),
    /// Prints what pages hold
    Page {
        #[command(flatten)]
        file: DbPathArg,
        #[arg(required_unless_present = "all", conflicts_with = "all")]
        ids: Vec<u64>,
        /// Every page that is in use
        #[arg(long)]
        all: bool,
        #[arg(long, default_value = "auto")]
        format_value: Encoding,
    },
    /// Prints one key and value of a leaf
    PageItem {
        #[command(flatten)]
        file: DbPathArg,
        id: u64,
        /// From 0
        item: usize,
        #[arg(long, conflicts_with = "value_only")]
        key_only: bool,
        #[arg(long)]
        value_only: bool,
        #[arg(long, default_value = "auto")]
        format: Encoding,
    },
    /// Prints pages in hex, however damaged they are
    Dump {
        #[command(flatten)]
        file: DbPathArg,
        #[arg(required = true)]
        ids: Vec<u64>,
    },
}

#[derive(Args)]
pub(super) struct DbPathArg {
    /// A bbolt file, or a data dir
    path: PathBuf,
}

impl Bolt {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let input = |file: &DbPathArg| InputPath::recognise(&file.path, globals.wal_dir.as_deref());
        let open = |file: &DbPathArg| input(file)?.open_db();
        match self {
            Bolt::Info(file) => info(&open(&file)?, out),
            Bolt::Check(file) => pages::check(&open(&file)?, out),
            Bolt::Buckets(file) => buckets::keys(&open(&file)?, &[], Encoding::Auto, out),
            Bolt::Inspect(file) => buckets::inspect(&open(&file)?, out),
            Bolt::Stats { file, prefix } => buckets::stats(&open(&file)?, &prefix.unwrap_or_default(), out),
            Bolt::Keys { file, buckets, format } => buckets::keys(&open(&file)?, &buckets, format, out),
            Bolt::Get { file, names, format, parse_format } => {
                let (key, path) = names.split_last().expect("two names are required");
                buckets::get(&open(&file)?, path, &parse_format.decode(key)?, format, out)
            }
            Bolt::Pages(file) => pages::list(&open(&file)?, out),
            Bolt::Page { file, all: true, format_value, .. } => {
                pages::show_all(&open(&file)?, format_value, out)
            }
            Bolt::Page { file, ids, format_value, .. } => pages::show(&open(&file)?, &ids, format_value, out),
            Bolt::PageItem { file, id, item, key_only, value_only, format } => {
                let [key, value] = pages::item(&open(&file)?, id, item)?;
                if !value_only {
                    format.print("key", &key, out)?;
                }
                if !key_only {
                    format.print("value", &value, out)?;
                }
                Ok(())
            }
            Bolt::Dump { file, ids } => {
                pages::dump(&input(&file)?.db()?, open(&file)?.page_size(), &ids, out)
            }
        }
    }
}

fn info(tx: &ReadTx, out: &mut Output) -> Result {
    if out.is_json() {
        out.record(Record::default().with("page_size", tx.page_size()))
    } else {
        out.line(format_args!("Page Size: {}", tx.page_size()))
    }
}
