//! Shows that the client takes its calls to other members while one is fenced, still gets that member's
//! status, and uses it again once it has healed.

use std::time::Duration;

use retcd_client::Client;
use retcd_testkit::{Member, wait_until};

const FLAGS: [&str; 2] = ["--heartbeat-interval=50", "--election-timeout=500"];
const REFUSED_PUTS: &str = r#"grpc_server_handled_total{grpc_code="Unavailable",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"}"#;
const PATIENCE: Duration = Duration::from_secs(60);

async fn connect(member: &Member) -> Client {
    Client::builder([member.client_url()]).timeout(PATIENCE).connect().await.unwrap()
}

async fn answering_member(client: &Client) -> u64 {
    client.status().await.unwrap().header.unwrap().member_id
}

/// Three members, of which the first is down, the second serves, and the third is fenced. It stays so until
/// the first starts, because the second has lost its checksums and nobody else can vouch for its db.
async fn with_a_fenced_member() -> Vec<Member> {
    let mut members = Member::cluster(3);
    for member in &mut members {
        member.spawn(&crate::server(), &FLAGS);
    }
    for member in &mut members {
        member.wait_ready();
    }
    connect(&members[2]).await.put("k", "precious").await.unwrap();
    members[2].stop();
    members[2].alter_db("precious", "spoilt!!");
    members[0].kill();
    members[1].kill();
    members[1].delete_checksums();
    members[2].spawn(&crate::server(), &FLAGS);
    members[1].start(&crate::server(), &FLAGS);
    members
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fenced_member_gives_its_status_and_gets_no_other_calls_until_it_has_healed() {
    let mut members = with_a_fenced_member().await;
    let client = connect(&members[2]).await;
    let status = client.status().await.unwrap();
    assert!(status.errors.iter().any(|line| line.starts_with("retcd: fenced")), "{status:?}");
    let fenced = status.header.unwrap().member_id;

    let writer = client.clone();
    let write = tokio::spawn(async move { writer.put("once", "v").await });
    wait_until("the put has been sent again", || {
        members[2].metric(REFUSED_PUTS).filter(|count| *count >= 2.0)
    });
    // The connection to the fenced member is kept.
    client.set_endpoints([members[2].client_url(), members[1].client_url()]).unwrap();
    write.await.unwrap().unwrap();
    assert_eq!(client.get("once").await.unwrap().kvs[0].version, 1);
    for _ in 0..10 {
        assert_ne!(answering_member(&client).await, fenced);
    }

    members[0].start(&crate::server(), &FLAGS);
    let is_used_again = async { while answering_member(&client).await != fenced {} };
    tokio::time::timeout(PATIENCE, is_used_again).await.expect("the member is still passed over");
    for _ in 0..2 {
        assert_eq!(client.get("k").await.unwrap().kvs[0].value, "precious");
    }
}
