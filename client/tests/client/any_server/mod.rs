//! Client tests that must pass against both retcd and etcd. They run the program that `crate::server`
//! returns, so that the interop suite can include this module too.

mod calls;
mod failures;
mod recipes;

use std::time::Duration;

use retcd_client::{Builder, Client};
use retcd_testkit::Member;

const FLAGS: [&str; 3] = ["--heartbeat-interval=50", "--election-timeout=500", "--bcrypt-cost=4"];

fn start(member: &mut Member, flags: &[&str]) {
    member.add_flags(&FLAGS);
    member.start(&crate::server(), flags);
}

fn builder<'a>(members: impl IntoIterator<Item = &'a Member>) -> Builder {
    Client::builder(members.into_iter().map(Member::client_url)).timeout(Duration::from_secs(60))
}

async fn lone_member() -> (Member, Client) {
    let mut member = Member::new();
    start(&mut member, &[]);
    let client = builder([&member]).connect().await.unwrap();
    (member, client)
}

/// Whether `work` is still waiting a moment from now. A slow machine can only make this true.
async fn is_waiting(work: impl Future) -> bool {
    tokio::time::timeout(Duration::from_millis(200), work).await.is_err()
}
