//! The `dump snap` command, which prints the Raft metadata and the v2 store of each `.snap` file. The v2
//! store's password hashes are masked.

use std::path::{Path, PathBuf};

use retcd_disk::OsDisk;
use serde_json::Value as Json;

use super::{DumpOutput, file_record, is_v2_secret};
use crate::Result;
use crate::value::{Record, Style, Value};

pub(super) fn dump(files: &[PathBuf], output: &mut DumpOutput) -> Result {
    for path in files {
        dump_file(path, output)?;
    }
    Ok(())
}

fn dump_file(path: &Path, output: &mut DumpOutput) -> Result {
    output.line("file", file_record(path))?;
    let snapshot = match retcd_snap::read_snap_file(&OsDisk, path) {
        Ok(snapshot) => snapshot,
        Err(cause) => return output.damage(cause),
    };
    let metadata = snapshot.metadata.clone().unwrap_or_default();
    output.line("snapshot", Record::of("raftpb.SnapshotMetadata", &metadata, Style::Inspection))?;
    match serde_json::from_slice::<Json>(snapshot.data()) {
        Ok(store) => dump_node(&store["Root"], output),
        Err(_) if snapshot.data().is_empty() => Ok(()),
        Err(cause) => output.damage(format_args!("{}: the v2 store is malformed: {cause}", path.display())),
    }
}

/// Prints the leaves below a node of the v2 store. The recursion is bounded by the JSON parser's limit on
/// depth.
fn dump_node(node: &Json, output: &mut DumpOutput) -> Result {
    if let Some(children) = node["Children"].as_object() {
        for child in children.values() {
            dump_node(child, output)?;
        }
        return Ok(());
    }
    let [path, value] = ["Path", "Value"].map(|field| node[field].as_str().unwrap_or_default());
    let value = if is_v2_secret(path.as_bytes()) { Value::masked() } else { value.into() };
    output.line("v2", Record::default().with("path", path).with("value", value))
}
