//! An expensive query from a peer does not hold up the Raft thread.

use std::fs;

use prost::Message;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{LeaseGrantRequest, LeaseTimeToLiveRequest, PutRequest};
use retcd_formats::leasepb::LeaseInternalRequest;
use retcd_testkit::http;

use crate::server::{Server, put, txn};

/// The clock ticks for which the member's threads have run: that of Raft, and all of them.
fn run_times(server: &Server) -> (u64, u64) {
    let mut raft = None;
    let mut all = 0;
    for thread in fs::read_dir(format!("/proc/{}/task", server.member.pid())).unwrap() {
        let thread = thread.unwrap().path();
        // A thread of the blocking pool may end meanwhile.
        let Ok(stat) = fs::read_to_string(thread.join("stat")) else { continue };
        let (name, fields) = stat.rsplit_once(") ").unwrap();
        let user_and_system = fields.split(' ').skip(11).take(2);
        let ticks: u64 = user_and_system.map(|ticks| ticks.parse::<u64>().unwrap()).sum();
        all += ticks;
        if name.ends_with("(raft") {
            *raft.get_or_insert(0) += ticks;
        }
    }
    (raft.expect("a thread is named raft"), all)
}

#[test]
fn a_forwarded_lease_call_is_not_worked_out_on_rafts_thread() {
    let server = Server::start(&[]);
    server.answer(server.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 1 }));
    for batch in 0..200 {
        let leased = |n| Request::RequestPut(PutRequest { lease: 1, ..put(&format!("{batch}/{n}"), "") });
        server.answer(server.kv().txn(txn((0..128).map(leased))));
    }
    let request = LeaseInternalRequest { request: Some(LeaseTimeToLiveRequest { id: 1, keys: true }) };
    let request = String::from_utf8(request.encode_to_vec()).unwrap();

    let (raft_before, all_before) = run_times(&server);
    while run_times(&server).1 < all_before + 100 {
        let connection = Box::new(http::connect(server.member.peer_address()).unwrap());
        assert_eq!(http::send(connection, "POST /leases/internal", &[], &request).unwrap().status, 200);
    }
    let raft_ticks = run_times(&server).0 - raft_before;
    assert!(raft_ticks < 50, "Raft's thread did {raft_ticks}% of the work");
}
