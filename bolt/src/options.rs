//! The settings with which a database is opened.

use crate::ChecksumFile;

/// How to open a [`Db`](crate::Db). The default opens an existing file for writing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Start a new database if the file is missing or has length 0.
    pub create: bool,
    /// Never write. The file is not checked as it opens, so what is sound in a damaged one can be read.
    pub read_only: bool,
    /// Take bbolt's `flock`, shared if read-only, or fail at once. On by default.
    ///
    /// Without the lock, [`Source::Pread`] is always used, and a writer must keep other writers away by
    /// itself. Another process may then commit while a reader is open. To outlast such commits, the reader
    /// starts by copying the pages that are likeliest to be reused: the branches and the last 4 MiB of each
    /// bucket.
    pub lock: bool,
    /// Where transactions read pages from. The default is the memory map.
    pub source: Source,
    /// The page size of a new file: a power of two from 1 KiB to 16 MiB, 4 KiB by default. An existing file
    /// keeps its own page size.
    pub page_size: Option<u32>,
    /// Write the list of free pages with each commit. On by default, as in bbolt.
    ///
    /// This library has no use for the list, but it spares Go programs a walk of the whole file.
    pub store_freelist: bool,
    /// Whether pages are verified, and where their checksums are kept. Off by default.
    pub checksums: Checksums,
}

/// Whether each page has a checksum, against which it is verified at every use. The database's own file is
/// the same either way.
///
/// The first memory map with checksums installs a handler for `SIGBUS`, which turns a read error under such a
/// map into damage. It passes any other `SIGBUS` on to the handler that was there before.
#[derive(Clone, Debug, Default)]
pub enum Checksums {
    /// Only the structure of a page is checked.
    #[default]
    Off,
    /// The checksums are computed as the file is opened for writing, so they catch only later damage. A
    /// read-only open does not read the whole file, and so has none.
    InMemory,
    /// The checksums are also saved with each commit, so they catch damage to a closed file too.
    ///
    /// If the checksum file is missing or damaged, or another program has written the database since, a
    /// writable open computes the checksums anew, and a read-only open has none.
    File(ChecksumFile),
}

/// Where transactions get their pages from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// A read-only memory map, on a disk that has them.
    #[default]
    Map,
    /// Copies read from the file. A transaction keeps the pages that lookups and cursors borrow from
    /// until it ends. Checks, statistics, compaction and [`for_each`](crate::Bucket::for_each) keep none.
    Pread,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            create: false,
            read_only: false,
            lock: true,
            source: Source::Map,
            page_size: None,
            store_freelist: true,
            checksums: Checksums::Off,
        }
    }
}

/// Builder methods. Each one sets the field of the same name.
#[expect(missing_docs, reason = "the fields are documented")]
impl Options {
    pub fn create(self, create: bool) -> Options {
        Options { create, ..self }
    }

    pub fn read_only(self, read_only: bool) -> Options {
        Options { read_only, ..self }
    }

    pub fn lock(self, lock: bool) -> Options {
        Options { lock, ..self }
    }

    pub fn source(self, source: Source) -> Options {
        Options { source, ..self }
    }

    pub fn page_size(self, page_size: impl Into<Option<u32>>) -> Options {
        Options { page_size: page_size.into(), ..self }
    }

    pub fn store_freelist(self, store_freelist: bool) -> Options {
        Options { store_freelist, ..self }
    }

    pub fn checksums(self, checksums: Checksums) -> Options {
        Options { checksums, ..self }
    }
}
