//! The library through its public API, as one test program.

mod model;
mod random;

use std::path::Path;

use retcd_bolt::{Db, Options};
use retcd_disk::SimDisk;

const DB: &str = "/db";

fn open_sim(disk: &SimDisk, options: Options) -> retcd_bolt::Result<Db> {
    Db::open_on(disk, Path::new(DB), options)
}

fn small_pages() -> Options {
    Options::default().create(true).page_size(1024)
}
