//! Tests that our encoders reproduce, byte for byte, the pages that real etcd wrote.

use retcd_testkit::{FIXTURES, Fixture};

use crate::page::{Meta, Page, PageId, encode_branch, encode_leaf};
use crate::tree::Walk;
use crate::{Db, Options};

#[test]
fn every_reachable_page_and_both_metas_encode_again_to_the_same_bytes() {
    for fixture in FIXTURES.map(Fixture::unpack) {
        for path in [fixture.db(), fixture.backup()] {
            let file = std::fs::read(&path).unwrap();
            let tx = Db::open(&path, Options::default().create(true)).unwrap().read();
            assert_eq!(tx.check(), []);
            assert!(std::fs::read(&path).unwrap() == file, "opening altered {path:?}");

            for (id, page) in (0..2).zip(file.chunks(tx.page_size() as usize)) {
                let mut encoded = Vec::new();
                Meta::decode(page).unwrap().encode(PageId(id), &mut encoded);
                assert_eq!(encoded, page);
            }
            let mut buckets = 0;
            let walked = Walk::new(tx.visible()).bucket_and_nested(tx.root(), |_, at| {
                let page = at.node.page().unwrap();
                let mut encoded = encode(page);
                if at.link.is_some() {
                    encoded.resize(encoded.len().next_multiple_of(tx.page_size() as usize), 0);
                }
                assert!(encoded == page.bytes, "{path:?} at byte {}", page.location.offset);
                buckets += usize::from(at.depth == 1);
            });
            assert_eq!(walked.map(|_| buckets).unwrap(), 11);
        }
    }
}

fn encode(page: &Page) -> Vec<u8> {
    let run = page.header.run();
    let indexes = 0..page.len();
    let mut out = Vec::new();
    if page.is_leaf() {
        encode_leaf(run, indexes.map(|index| page.entry(index).unwrap()), &mut out);
    } else {
        encode_branch(run, indexes.map(|index| (page.key(index).unwrap(), page.child(index))), &mut out);
    }
    out
}
