//! Shows that the recipes keep their guarantees: locks, elections, barriers, queues, software transactions
//! and the service registry.

use futures_util::future::join_all;
use retcd_client::naming::{Instance, Registry};
use retcd_client::recipes::*;
use retcd_client::{Client, Error, Keys, Result};
use retcd_formats::etcdserverpb::StatusRequest;

use super::{is_waiting, lone_member};

async fn session(client: &Client) -> Session {
    Session::new(client, 60).await.unwrap()
}

fn number(value: Option<impl AsRef<[u8]>>) -> u32 {
    value.map_or(0, |value| str::from_utf8(value.as_ref()).unwrap().parse().unwrap())
}

#[tokio::test]
async fn a_mutex_excludes_across_sessions_and_within_one() {
    let (_member, client) = lone_member().await;
    let a = session(&client).await;
    let b = session(&client).await;
    let count = |session: &Session| {
        let mutex = Mutex::new(session, "lock");
        let client = client.clone();
        tokio::spawn(async move {
            for _ in 0..5 {
                let _dropped_without_unlock = mutex.lock().await.unwrap();
                let seen = number(client.get("n").await.unwrap().kvs.first().map(|pair| &pair.value));
                client.put("n", (seen + 1).to_string()).await.unwrap();
            }
        })
    };
    for outcome in join_all([&a, &a, &b, &b].map(count)).await {
        outcome.unwrap();
    }
    assert_eq!(client.get("n").await.unwrap().kvs[0].value, "20");
}

#[tokio::test]
async fn a_waiter_can_give_up_or_lose_its_session() {
    let (_member, client) = lone_member().await;
    let holder = session(&client).await;
    let waiter = session(&client).await;
    let [held, wanted] = [&holder, &waiter].map(|session| Mutex::new(session, "lock"));
    let guard = held.lock().await.unwrap();
    assert_eq!(guard.key(), format!("lock/{:x}", holder.lease()).as_bytes());
    assert!(wanted.try_lock().await.unwrap().is_none());
    assert!(is_waiting(wanted.lock()).await);
    guard.unlock().await.unwrap();

    let _guard = held.lock().await.unwrap();
    let (outcome, closed) = tokio::join!(wanted.lock(), waiter.clone().close());
    assert!(closed.is_ok() && matches!(outcome, Err(Error::LeaseExpired)), "{outcome:?}");
}

#[tokio::test]
async fn readers_share_and_wait_behind_an_earlier_writer() {
    let (_member, client) = lone_member().await;
    let lock = RwLock::new(&session(&client).await, "rw");
    let readers = [lock.read().await.unwrap(), lock.read().await.unwrap()];
    let mut writer = Box::pin(lock.write());
    while client.get(Keys::prefix("rw/write/")).await.unwrap().count == 0 {
        assert!(is_waiting(&mut writer).await);
    }
    assert!(is_waiting(&mut writer).await && is_waiting(lock.read()).await);
    drop(readers);
    writer.await.unwrap().unlock().await.unwrap();
    assert!(lock.read().await.unwrap().key().starts_with(b"rw/read/"));
}

#[tokio::test]
async fn an_observer_follows_leaders_and_their_values() {
    let (_member, client) = lone_member().await;
    let election = Election::new(&client, "boss");
    let second = session(&client).await;
    let mut leaders = election.observe();
    assert!(is_waiting(leaders.message()).await);
    let first = election.campaign(&session(&client).await, "a").await.unwrap();
    assert_eq!(leaders.message().await.unwrap().unwrap().value, "a");
    let mut rival = Box::pin(election.campaign(&second, "b"));
    assert!(is_waiting(&mut rival).await);
    first.proclaim("a2").await.unwrap();
    assert_eq!(leaders.message().await.unwrap().unwrap().value, "a2");

    client.delete(first.guard().key()).await.unwrap();
    assert!(matches!(
        (first.lost().await, first.proclaim("a3").await),
        (Error::ClaimLost, Err(Error::ClaimLost))
    ));
    let rival = rival.await.unwrap();
    assert_eq!(leaders.message().await.unwrap().unwrap().value, "b");
    rival.resign().await.unwrap();
    assert!(election.leader().await.unwrap().is_none());
}

#[tokio::test]
async fn barriers_hold_until_released_or_full() {
    let (_member, client) = lone_member().await;
    let gate = Barrier::new(&client, "gate");
    assert!(gate.hold().await.unwrap() && !gate.hold().await.unwrap());
    let mut waiting = Box::pin(gate.wait());
    assert!(is_waiting(&mut waiting).await);
    gate.release().await.unwrap();
    waiting.await.unwrap();

    let pair = DoubleBarrier::new(&session(&client).await, "pair", 2);
    let mut first = Box::pin(pair.enter());
    assert!(is_waiting(&mut first).await);
    let (first, second) = tokio::try_join!(first, pair.enter()).unwrap();
    assert!(matches!(pair.enter().await, Err(Error::Invalid(_))));
    let mut leaving = Box::pin(second.leave());
    assert!(is_waiting(&mut leaving).await);
    tokio::try_join!(leaving, first.leave()).unwrap();
    assert_eq!(client.get(Keys::all()).await.unwrap().count, 0);
}

#[tokio::test]
async fn queues_hand_out_each_item_once_and_in_order() {
    let (_member, client) = lone_member().await;
    let queue = Queue::new(&client, "q");
    let items = ["a", "b", "c", "d"];
    let (taken, _) =
        tokio::join!(join_all(items.map(|_| queue.pop())), join_all(items.map(|item| queue.push(item))));
    let mut taken: Vec<_> = taken.into_iter().map(Result::unwrap).collect();
    taken.sort();
    assert_eq!(taken, items);

    let urgent = PriorityQueue::new(&client, "p");
    for (item, priority) in [("c", 10), ("a", 9), ("d", 10), ("b", 9)] {
        urgent.push(item, priority).await.unwrap();
        queue.push(item).await.unwrap();
    }
    assert_eq!(client.get("p/00010/0000000000000001").await.unwrap().kvs[0].value, "d");
    for expected in [("a", "c"), ("b", "a"), ("c", "d"), ("d", "b")] {
        assert_eq!(
            (urgent.pop().await.unwrap(), queue.pop().await.unwrap()),
            (expected.0.into(), expected.1.into())
        );
    }
}

#[tokio::test]
async fn each_isolation_notices_its_own_conflicts() {
    let (_member, client) = lone_member().await;
    for (isolation, attempts_if_read_changes, attempts_if_written_changes) in [
        (Isolation::SerializableSnapshot, 2, 2),
        (Isolation::Serializable, 2, 1),
        (Isolation::RepeatableRead, 2, 1),
        (Isolation::ReadCommitted, 1, 1),
    ] {
        for (disturbed, expected) in
            [("read", attempts_if_read_changes), ("written", attempts_if_written_changes)]
        {
            let client = client.clone();
            let mut attempts = 0;
            let in_a_task = tokio::spawn(async move {
                let client = &client;
                let attempt = |mut stm: Stm| {
                    attempts += 1;
                    async move {
                        stm.get("read").await?;
                        if attempts == 1 {
                            client.put(disturbed, "meanwhile").await?;
                        }
                        stm.put("written", "7");
                        assert_eq!(number(stm.get("written").await?), 7);
                        Result::<_>::Ok(attempts)
                    }
                };
                client.stm(isolation, attempt).await
            });
            assert_eq!(in_a_task.await.unwrap().unwrap(), expected, "{isolation:?}, {disturbed}");
        }
    }
}

#[tokio::test]
async fn a_tonic_channel_follows_the_registry() {
    let (first, client) = lone_member().await;
    let (second, _) = lone_member().await;
    let registry = Registry::new(&client, "svc");
    client.put("svc/junk", "not json").await.unwrap();
    let [a, b] = [&first, &second].map(|member| Instance::new(member.client_address().to_string()));
    registry.add("a", &a, None).await.unwrap();
    let channel = registry.channel(|instance| format!("http://{}", instance.address).parse().ok());
    let mut service = retcd_rpc::maintenance_client::MaintenanceClient::new(channel);
    let mut who_answers = async || service.status(StatusRequest {}).await.unwrap().into_inner().leader;
    let at_first = who_answers().await;
    assert_eq!(at_first, client.status().await.unwrap().leader);

    registry.update([("a", None), ("b", Some(&b))], None).await.unwrap();
    while who_answers().await == at_first {}
    assert_eq!(registry.list().await.unwrap(), [("b".to_owned(), b)].into());
}
