//! Encodes and decodes a `.snap` file. The file is one protobuf message that holds an encoded Raft snapshot
//! and its CRC, which is checked before the snapshot is decoded.

use std::path::Path;

use bytes::Bytes;
use prost::Message;
use retcd_disk::{Access, Disk};
use retcd_formats::{decode, raftpb, snappb};

use crate::{Error, Result};

/// The largest file that is read, which is protobuf's own limit on a message. Without v2 user data a file
/// takes a few kilobytes.
const FILE_BYTES_MAX: u64 = i32::MAX as u64;

pub fn read_snap_file(disk: &dyn Disk, path: &Path) -> Result<raftpb::Snapshot> {
    let bytes = disk.open(path, Access::Read)?.read_all(FILE_BYTES_MAX)?;
    decode_snap(path, bytes.into())
}

pub fn encode_snap(snapshot: &raftpb::Snapshot) -> Vec<u8> {
    let data = snapshot.encode_to_vec();
    snappb::Snapshot { crc: Some(crc32c::crc32c(&data)), data: Some(data.into()) }.encode_to_vec()
}

/// Decodes the bytes of a `.snap` file. `path` is used only to name the file in errors.
pub fn decode_snap(path: &Path, bytes: Bytes) -> Result<raftpb::Snapshot> {
    let corrupt = |offset: usize, what| Error::Corrupt { path: path.to_owned(), offset: offset as u64, what };
    let file_len = bytes.len();
    let envelope: snappb::Snapshot =
        decode("the file", bytes).map_err(|cause| corrupt(0, cause.to_string()))?;
    let (Some(stored), Some(data)) = (envelope.crc, envelope.data.filter(|data| !data.is_empty())) else {
        return Err(corrupt(0, "the file lacks its snapshot or its CRC".to_owned()));
    };
    let data_offset = file_len - data.len();
    let computed = crc32c::crc32c(&data);
    if computed != stored {
        let what = format!("the snapshot has CRC {computed:08x}, not the {stored:08x} stored with it");
        return Err(corrupt(data_offset, what));
    }
    decode("the snapshot", data).map_err(|cause| corrupt(data_offset, cause.to_string()))
}
