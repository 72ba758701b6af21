//! Changes trees and commits them.
//!
//! A write transaction copies each node that it touches into its draft, and edits it there without regard to
//! the page size (`edit`). Only the commit gives the tree its stored shape, by bbolt's rules. It merges the
//! nodes that became too small (`rebalance`), splits nodes into pages (`spill`), writes those where no reader
//! can see them (`allocator`, `output`), and then writes a meta page (`commit`).

mod allocator;
mod commit;
mod edit;
mod extents;
mod output;
mod rebalance;
mod spill;

pub(crate) use self::commit::{Durability, WriterState};
pub(crate) use self::edit::Editor;
