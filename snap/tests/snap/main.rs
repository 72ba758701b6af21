//! Snapshot files through the public API, as one test program.

mod backup;
mod dir;
mod healing;

use retcd_disk::{Access, Disk, SimDisk};

/// Writes a durable file in the root directory.
fn put(disk: &SimDisk, path: &str, bytes: &[u8]) {
    let file = disk.open(path.as_ref(), Access::Create).unwrap();
    file.set_size(0).unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.sync_data().unwrap();
    disk.sync_dir("/".as_ref()).unwrap();
}
