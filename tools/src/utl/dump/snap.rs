use std::path::{Path, PathBuf};

use retcd_disk::OsDisk;
use serde_json::Value as Json;

use super::{Output, file_record, is_v2_secret};
use crate::Result;
use crate::value::{Record, Style, Value};

pub(super) fn dump(files: &[PathBuf], output: &mut Output) -> Result {
    files.iter().try_for_each(|path| dump_file(path, output))
}

fn dump_file(path: &Path, output: &mut Output) -> Result {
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

/// The JSON parser has bounded the depth.
fn dump_node(node: &Json, output: &mut Output) -> Result {
    if let Some(children) = node["Children"].as_object() {
        return children.values().try_for_each(|child| dump_node(child, output));
    }
    let [path, value] = ["Path", "Value"].map(|field| node[field].as_str().unwrap_or_default());
    let value = if is_v2_secret(path.as_bytes()) { Value::masked() } else { value.into() };
    output.line("v2", Record::default().with("path", path).with("value", value))
}
