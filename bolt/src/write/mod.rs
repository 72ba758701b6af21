//! Changing trees.
//!
//! A write transaction copies each node it touches into a [`Draft`], and edits it there without
//! regard to the page size (`edit`). Only the commit gives the tree its stored shape, by bbolt's
//! rules: it merges nodes that became too small (`rebalance`), cuts all into pages (`spill`), puts
//! those where no reader looks (`freelist`, `output`), and then writes a meta page (`commit`).

mod allocator;
mod arena;
mod commit;
mod draft;
mod edit;
mod extents;
mod output;
mod rebalance;
mod spill;

pub(crate) use self::arena::{Arena, Content};
pub(crate) use self::commit::{Durability, Writer};
pub(crate) use self::draft::{BucketId, Draft, DraftNode, NodeId};
pub(crate) use self::edit::Editor;
