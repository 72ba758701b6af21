//! Shows that calls, watches and leases survive the loss of a member, and that an error says whether a write
//! may have been applied.

use std::collections::BTreeSet;
use std::time::Duration;

use retcd_client::recipes::Session;
use retcd_client::{Error, Keys, Put, Watch};
use retcd_testkit::{Member, wait_until};

use super::{FLAGS, builder, lone_member};

#[tokio::test(flavor = "multi_thread")]
async fn calls_watches_and_sessions_outlast_each_member_in_turn() {
    let mut members = Member::cluster(3);
    for member in &mut members {
        member.spawn(&crate::server(), &FLAGS);
    }
    for member in &mut members {
        member.wait_ready();
    }
    let client = builder(&members).connect().await.unwrap();
    let mut answered = BTreeSet::new();
    while answered.len() < 3 {
        answered.insert(client.status().await.unwrap().header.unwrap().member_id);
    }
    let session = Session::new(&client, 20).await.unwrap();
    let mut watcher = client.watch(Watch::new(Keys::all())).await.unwrap();

    let mut keys = (0..).map(|n| format!("k{n}"));
    for member in &mut members {
        member.kill();
        // A read waits out the election.
        client.get("k0").await.unwrap();
        for key in keys.by_ref().take(10) {
            let written = client.send(Put::new(key, "").lease(session.lease())).await;
            assert!(written.as_ref().err().is_none_or(Error::is_indefinite), "{written:?}");
        }
        member.start(&crate::server(), &FLAGS);
    }

    let last = client.put("last", "").await.unwrap().header.unwrap().revision;
    let stored = client.get(Keys::all()).await.unwrap().kvs;
    assert!(stored.len() > 20 && stored.iter().all(|pair| pair.version == 1), "no write is applied twice");
    let mut revisions = Vec::new();
    while revisions.last() != Some(&last) {
        let events = watcher.message().await.unwrap().events;
        revisions.extend(events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision));
    }
    assert_eq!(revisions, Vec::from_iter(2..=last));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_says_whether_a_write_may_have_happened() {
    let (mut member, client) = lone_member().await;
    let hasty = client.with_timeout(Duration::from_millis(300));
    member.pause();
    wait_until("the member is stopped", || (!member.is_healthy()).then_some(()));
    assert!(matches!(hasty.put("a", "1").await, Err(Error::TimedOut)));

    // The value is far larger than anything else that the client sends, so it shows in the member's socket.
    const VALUE_BYTES: usize = 8_000;
    let writer = client.clone();
    let in_flight = tokio::spawn(async move { writer.put("b", vec![0u8; VALUE_BYTES]).await });
    wait_until("the put has reached the member", || (unread_bytes(&member) >= VALUE_BYTES).then_some(()));
    member.kill();
    let cut_off = in_flight.await.unwrap();
    assert!(matches!(cut_off, Err(Error::Disconnected(_))), "{cut_off:?}");
    let unsent = hasty.put("c", "1").await.unwrap_err();
    assert!(
        matches!(&unsent, Error::Unreachable(cause) if cause.contains(&member.client_url())),
        "{unsent:?}"
    );

    let waiting = tokio::spawn(async move { client.put("d", "1").await });
    member.start(&crate::server(), &[]);
    assert_eq!(waiting.await.unwrap().unwrap().header.unwrap().revision, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_is_renewed_until_it_is_revoked_or_out_of_reach() {
    let (mut member, client) = lone_member().await;
    let lease = client.lease_grant(3).await.unwrap().id;
    let mut renewals = client.lease_keep_alive(lease);
    // A lease is renewed every third of its TTL, so five renewals outlast the original TTL.
    for _ in 0..5 {
        assert_eq!(renewals.message().await.unwrap().unwrap().ttl, 3);
    }
    client.lease_revoke(lease).await.unwrap();
    assert!(matches!(renewals.message().await, Err(Error::LeaseExpired)));

    let session = Session::new(&client, 1).await.unwrap();
    member.kill();
    session.expired().await;
}

/// How many bytes clients have sent to the member that it has not read yet.
fn unread_bytes(member: &Member) -> usize {
    let port = format!(":{:04X}", member.client_address().port());
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let mut total = 0;
    for socket in sockets.lines().skip(1) {
        // The columns are: slot, local address, remote address, state, and `send queue:receive queue`.
        let columns: Vec<&str> = socket.split_whitespace().collect();
        if columns[1].ends_with(&port) {
            let (_, received) = columns[4].split_once(':').unwrap();
            total += usize::from_str_radix(received, 16).unwrap();
        }
    }
    total
}
