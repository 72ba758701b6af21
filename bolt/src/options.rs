//! The settings with which a database is opened.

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
}
