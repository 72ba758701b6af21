//! Shows that the Rust client and the Go client can share the same locks, queues and service registry.

use std::path::Path;
use std::process::Command;

use retcd_client::naming::{Instance, Registry};
use retcd_client::recipes::{Mutex, PriorityQueue, Queue, RwLock, Session};
use retcd_client::{Client, Keys};
use retcd_interop::{output_of, start};
use retcd_testkit::{Member, peer, program, project_root};

const ROUNDS: u32 = 20;

#[test]
fn rust_and_go_exclude_each_other_on_retcd() {
    contend(&program("retcd"));
}

#[test]
fn rust_and_go_exclude_each_other_on_etcd() {
    contend(&peer("3.7", "etcd"));
}

#[tokio::main]
async fn contend(server: &Path) {
    let mut member = Member::new();
    start(&mut member, server, "3.7", &[]);
    let client = Client::connect([member.client_url()]).await.unwrap();
    let session = Session::new(&client, 60).await.unwrap();
    let mutex = Mutex::new(&session, "mutex");
    let rw_lock = RwLock::new(&session, "rw");
    let registry = Registry::new(&client, "service");
    registry.add("rust", &Instance::new("rust:1"), None).await.unwrap();
    Queue::new(&client, "to-go").push("plain").await.unwrap();
    for (item, priority) in [("later", 10), ("urgent", 9)] {
        PriorityQueue::new(&client, "ranked").push(item, priority).await.unwrap();
    }

    let first_turns = (mutex.lock().await.unwrap(), rw_lock.read().await.unwrap());
    let mut go = Command::new("go");
    go.args(["run", "./contender", &member.client_url(), &ROUNDS.to_string()]);
    go.current_dir(project_root().join("tests/interop/go"));
    let go = tokio::task::spawn_blocking(move || output_of(&mut go));
    for (counter, first_turn) in [("mutex", first_turns.0), ("rw", first_turns.1)] {
        // From here on they take turns, as each gets in line while the other holds the lock.
        while client.get(Keys::prefix(format!("{counter}/"))).await.unwrap().count < 2 {
            assert!(!go.is_finished(), "{:?}", go.await);
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        assert_eq!(count(&client, counter).await, 0, "Go waits");
        drop(first_turn);
        for _ in 0..ROUNDS {
            let guard = if counter == "mutex" { mutex.lock().await } else { rw_lock.write().await }.unwrap();
            client.put(counter, (count(&client, counter).await + 1).to_string()).await.unwrap();
            guard.unlock().await.unwrap();
        }
    }
    assert_eq!(go.await.unwrap(), "plain urgent rust:1\n");
    assert_eq!([count(&client, "mutex").await, count(&client, "rw").await], [2 * ROUNDS; 2]);
    assert_eq!(Queue::new(&client, "to-rust").pop().await.unwrap(), "plain");
    for expected in ["later", "last"] {
        assert_eq!(PriorityQueue::new(&client, "ranked").pop().await.unwrap(), expected);
    }
    assert_eq!(registry.list().await.unwrap()["go"].address, "go:1");
}

async fn count(client: &Client, key: &str) -> u32 {
    let found = client.get(key).await.unwrap();
    found.kvs.first().map_or(0, |pair| str::from_utf8(&pair.value).unwrap().parse().unwrap())
}
