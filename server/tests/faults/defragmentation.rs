use std::fs::{self, File};
use std::io::Read;
use std::time::Duration;

use retcd_formats::etcdserverpb::DefragmentRequest;
use retcd_testkit::wait_until;

use crate::server::{Server, put};

/// Whether the member still has a handle to a db that has lost its name.
fn holds_old_db(server: &Server) -> bool {
    let handles = fs::read_dir(format!("/proc/{}/fd", server.member.pid())).unwrap();
    let mut targets = handles.filter_map(|handle| fs::read_link(handle.ok()?.path()).ok());
    targets.any(|target| target.ends_with("db (deleted)"))
}

#[test]
fn a_reader_of_the_replaced_db_gets_the_whole_file() {
    let server = Server::start(&[]);
    for n in 0..20 {
        server.answer(server.kv().put(put(&format!("key{n}"), vec![7; 1 << 20])));
    }
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    wait_until("a db that nobody reads is freed", || (!holds_old_db(&server)).then_some(()));

    let expected = fs::read(server.member.db()).unwrap();
    let mut reader = File::open(server.member.db()).unwrap();
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    // Nothing is to happen, so there is no condition to wait for. Freeing would begin after a second.
    std::thread::sleep(Duration::from_secs(2));
    let mut read = Vec::new();
    reader.read_to_end(&mut read).unwrap();
    assert!(read.len() > 20 << 20 && read == expected, "{} of {} bytes", read.len(), expected.len());

    assert!(holds_old_db(&server), "the reader would have to free the whole file at once");
    drop(reader);
    wait_until("the old db is freed", || (!holds_old_db(&server)).then_some(()));
}
