//! A member refuses malformed messages from its peers, and a first start that contradicts the cluster. It
//! names the cause, and the cluster goes on working.

use std::io::{Read, Write};
use std::net::TcpStream;

use prost::Message as _;
use retcd_formats::etcdserverpb::ResponseHeader;
use retcd_formats::raftpb::{ConfState, Entry, Message, MessageType, Snapshot, SnapshotMetadata};
use retcd_interop::cluster::{Cluster, RETCD, server};

/// Posts to member 0 as member 1 would. Returns the response's status line and body.
fn post(cluster: &Cluster, path: &str, body: &[u8]) -> String {
    post_as(cluster, cluster.status(1).header.unwrap(), path, body)
}

fn post_as(cluster: &Cluster, header: ResponseHeader, path: &str, body: &[u8]) -> String {
    let head = format!(
        "POST {path} HTTP/1.0\r\nX-Server-From: {:x}\r\nX-Server-Version: 3.7.1\r\nX-Etcd-Cluster-ID: {:x}\r\nContent-Length: {}\r\n\r\n",
        header.member_id,
        header.cluster_id,
        body.len()
    );
    let mut connection = TcpStream::connect(cluster[0].peer_address()).unwrap();
    let mut response = Vec::new();
    // A refusal may come, and the connection end, before all is sent.
    _ = connection.write_all(&[head.as_bytes(), body].concat());
    _ = connection.read_to_end(&mut response);
    String::from_utf8_lossy(&response).into_owned()
}

#[test]
fn malformed_and_oversized_messages_are_refused_with_their_cause() {
    let cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    let to = Some(cluster.id(0));
    let from = Some(cluster.id(1));
    let term = Some(cluster.status(0).raft_term);
    let message =
        |kind: MessageType| Message { r#type: Some(kind.into()), to, from, term, ..Default::default() };
    let conf_state = Some(ConfState { voters: vec![cluster.id(0), cluster.id(1)], ..Default::default() });
    let metadata = Some(SnapshotMetadata { conf_state, index: Some(500), term: Some(90) });
    let snapshot = Message {
        term: Some(90),
        snapshot: Some(Snapshot { data: None, metadata }),
        ..message(MessageType::MsgSnap)
    }
    .encode_to_vec();
    let framed = |len: u64, rest: &[&[u8]]| [&len.to_be_bytes()[..], &rest.concat()].concat();
    // Each pair of bytes is an empty entry.
    let crowded = [0x3a, 0].repeat((1 << 20) + 1);
    for (path, body, cause) in [
        ("/raft", crowded.clone(), "more than 1048576 entries"),
        ("/raft/snapshot", framed(crowded.len() as u64, &[&crowded]), "more than 1048576 entries"),
        ("/raft", vec![0xff; 9], "its body is malformed"),
        (
            "/raft",
            Message { to: Some(5), ..message(MessageType::MsgTimeoutNow) }.encode_to_vec(),
            "it is for member 5",
        ),
        ("/raft", snapshot.clone(), "a snapshot came without its db"),
        ("/raft/snapshot", framed(1 << 40, &[]), "at most 64 MiB"),
        (
            "/raft/snapshot",
            framed(snapshot.len() as u64, &[&snapshot, &[7; 40_000]]),
            "cannot take this snapshot",
        ),
        ("/leases", vec![0; 70_000], "larger than 65536 bytes"),
    ] {
        let response = post(&cluster, path, &body);
        assert!(response.starts_with("HTTP/1.0 4") && response.contains(cause), "{response}");
    }

    let garbage = Entry { data: Some(vec![0xff; 4].into()), ..Default::default() };
    for (dropped, reason) in [
        (
            Message { term: None, entries: vec![garbage], ..message(MessageType::MsgProp) },
            "no member could apply it",
        ),
        (Message { term: None, ..message(MessageType::MsgReadIndex) }, "it names no read"),
        (
            Message { index: Some(1 << 40), ..message(MessageType::MsgAppResp) },
            "entries that were never sent",
        ),
        (Message { term: Some(u64::MAX), ..message(MessageType::MsgVote) }, "a term or index is absurd"),
    ] {
        post(&cluster, "/raft", &dropped.encode_to_vec());
        cluster[0].wait_for_log(reason);
    }
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert_eq!(Some(cluster.status(0).raft_term), term);

    cluster.make_leader(2);
    let forwarded_twice =
        Message { term: Some(cluster.status(2).raft_term), ..message(MessageType::MsgTransferLeader) };
    assert!(post(&cluster, "/raft", &forwarded_twice.encode_to_vec()).starts_with("HTTP/1.0 204"));
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn a_db_that_is_ahead_of_its_snapshot_is_refused() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(1);
    let to = cluster.id(0);
    let from = cluster.id(1);
    let behind = cluster.status(0);
    let voters = vec![to, from, cluster.id(2)];
    cluster[0].kill();
    cluster.write(1, 20);
    // A clean stop leaves a db with all of that, and a snapshot to go with it.
    cluster[2].stop();
    cluster[1].pause();
    cluster[0].spawn(&server(RETCD), &[]);
    cluster[0].wait_for_log("serving peer traffic");

    let snaps = retcd_snap::SnapDir::new(
        std::sync::Arc::new(retcd_disk::OsDisk),
        cluster[2].data_dir().join("member/snap"),
    );
    let mut snapshot = snaps.load(snaps.list().unwrap()[0]).unwrap();
    let conf_state = Some(ConfState { voters, ..Default::default() });
    let term = Some(behind.raft_term);
    snapshot.metadata = Some(SnapshotMetadata { conf_state, index: Some(behind.raft_index + 10), term });
    let kind = Some(MessageType::MsgSnap.into());
    let snapshot = Some(snapshot);
    let message =
        Message { r#type: kind, to: Some(to), from: Some(from), term, snapshot, ..Default::default() };
    let message = message.encode_to_vec();
    let body =
        [&(message.len() as u64).to_be_bytes()[..], &message, &std::fs::read(cluster[2].db()).unwrap()];
    let sender = ResponseHeader { member_id: from, ..behind.header.unwrap() };
    let response = post_as(&cluster, sender, "/raft/snapshot", &body.concat());
    assert!(response.starts_with("HTTP/1.0 400") && response.contains("beyond the snapshot"), "{response}");

    cluster[1].resume();
    cluster.start(2, RETCD, &[]);
    cluster[0].wait_ready();
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn a_first_start_that_cannot_be_right_is_refused_and_leaves_no_files() {
    let mut cluster = Cluster::of(&[RETCD; 3], &[]);
    // The cluster's version is decided only while all members are up, and the last case needs it.
    cluster[0].wait_for_log("etcd 3.7 can take this data dir\"");
    cluster[1].wait_for_log("etcd 3.7 can take this data dir\"");
    cluster[2].kill();
    std::fs::remove_dir_all(cluster[2].data_dir()).unwrap();
    let two = format!("--initial-cluster=m0={},m2={}", cluster[0].peer_url(), cluster[2].peer_url());
    for (flags, cause) in [
        (&[][..], "has already been bootstrapped"),
        (&["--name=other"], "couldn't find local name \\\"other\\\""),
        (&["--initial-advertise-peer-urls=http://127.0.0.1:1"], "they must be the same"),
        (&["--initial-cluster-state=existing", &two], "member count is unequal"),
        (
            &["--initial-cluster-state=existing", "--etcd-version=3.6"],
            "incompatible with current running cluster",
        ),
    ] {
        cluster[2].spawn(&server(RETCD), flags);
        assert_eq!(cluster[2].wait_exit().code(), Some(1));
        assert!(cluster[2].log().contains(cause), "{cause}");
        assert!(!cluster[2].data_dir().exists());
    }
}
