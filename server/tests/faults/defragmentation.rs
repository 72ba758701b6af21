//! A defragmentation frees the old db, but never while another process is still reading it.

use std::fs::{self, File};
use std::io::Read;

use retcd_formats::etcdserverpb::DefragmentRequest;
use retcd_testkit::wait_until;

use crate::server::{Server, put};

/// Whether the member still has a handle to a db that has lost its name.
fn holds_old_db(server: &Server) -> bool {
    let handles = fs::read_dir(format!("/proc/{}/fd", server.member.pid())).unwrap();
    let mut targets = handles.filter_map(|handle| fs::read_link(handle.ok()?.path()).ok());
    targets.any(|target| target.ends_with("db (deleted)"))
}

/// The list of all that the member has mapped into memory.
fn mappings(server: &Server) -> String {
    fs::read_to_string(format!("/proc/{}/maps", server.member.pid())).unwrap()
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
    assert!(mappings(&server).contains("member/snap/db\n"));
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    // The backend unmaps the old db and first tries to truncate it in one step. A physical compaction is
    // answered only after a later step, so by then the member has had its chance to cut the file short.
    wait_until("the old db is unmapped", || (!mappings(&server).contains("db (deleted)")).then_some(()));
    server.compact(server.revision());
    let mut read = Vec::new();
    reader.read_to_end(&mut read).unwrap();
    assert!(read.len() > 20 << 20 && read == expected, "{} of {} bytes", read.len(), expected.len());

    assert!(holds_old_db(&server), "the reader would have to free the whole file at once");
    drop(reader);
    wait_until("the old db is freed", || (!holds_old_db(&server)).then_some(()));
}
