//! Shows that a member embedded in this process can be started, stopped and restarted, serves the client, and
//! refuses settings that cannot work.

use std::time::Duration;

use retcd_client::{Client, Error};
use retcd_server::embed::{Config, Server};
use retcd_testkit::{Member, Port};

#[tokio::test]
async fn a_member_stops_and_starts_again_while_its_clients_live_on() {
    let place = Member::new();
    let start =
        async || Server::start(Config::loopback(place.data_dir())).await.unwrap().ready().await.unwrap();
    let server = start().await;
    let client = server.client();
    client.put("a", "1").await.unwrap();
    assert_eq!(client.member_list().await.unwrap().members[0].client_ur_ls, server.client_urls());
    server.stop().await.unwrap();
    let late = client.with_timeout(Duration::from_millis(200)).get("a").await;
    assert!(matches!(late, Err(Error::Unreachable(_))), "{late:?}");

    let server = start().await;
    assert_eq!(Client::connect(server.client_urls()).await.unwrap().get("a").await.unwrap().count, 1);
}

#[tokio::test]
async fn dropping_a_member_frees_its_port() {
    let server = Server::temporary().await.unwrap();
    let address = server.client_urls()[0].replace("http://", "");
    drop(server);
    let port_closes = async { while tokio::net::TcpStream::connect(&address).await.is_ok() {} };
    tokio::time::timeout(Duration::from_secs(60), port_closes).await.expect("the port is still open");
}

#[tokio::test(flavor = "multi_thread")]
async fn three_members_share_a_process_and_one_hears_of_its_removal() {
    let place = Member::new();
    let ports = [(); 3].map(|()| Port::reserve());
    let all: Vec<_> = ports.iter().enumerate().map(|(n, port)| format!("m{n}={}", port.url())).collect();
    let mut starting = Vec::new();
    for (n, port) in ports.iter().enumerate() {
        let config = Config::loopback(place.scratch().join(n.to_string()))
            .set("name", format_args!("m{n}"))
            .set("listen-peer-urls", port.url())
            .set("initial-advertise-peer-urls", port.url())
            .set("initial-cluster", all.join(","))
            .set("strict-reconfig-check", false);
        starting.push(Server::start(config).await.unwrap().ready());
    }
    let mut servers = futures_util::future::try_join_all(starting).await.unwrap();
    let status = servers[0].client().status().await.unwrap();
    let follower = usize::from(status.leader == status.header.unwrap().member_id);
    let id = servers[follower].client().status().await.unwrap().header.unwrap().member_id;
    servers[2].client().member_remove(id).await.unwrap();
    assert!(servers[follower].failure().await.is_removal());
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_refused() {
    let place = Member::new();
    for (name, value, cause) in [
        ("snapshot-cuont", "1", "snapshot-count"),
        ("log-level", "debug", "subscriber"),
        ("version", "true", "remove"),
    ] {
        let refused = Server::start(Config::loopback(place.data_dir()).set(name, value)).await.unwrap_err();
        assert!(refused.to_string().contains(cause), "{refused}");
    }
}
