//! With auth on, every call is checked against the permissions of its user, and passwords and tokens stay
//! safe.

use retcd_formats::Refusal::{self, PermissionDenied, UserEmpty};
use retcd_formats::authpb::Permission;
use retcd_formats::etcdserverpb::request_op::Request::{
    RequestDeleteRange, RequestPut, RequestRange, RequestTxn,
};
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::{Fixture, Member, tree_contents};
use tonic::Status;

use crate::server::{PATIENCE, Server, Watch, assert_refused, delete, put, range, txn, watch};

const READ: i32 = 0;
const WRITE: i32 = 1;
const BOTH: i32 = 2;

/// Auth is on, and the server's own client is root. `ann` may use `mine`, read `read` and write `write`.
fn guarded(flags: &'static [&'static str]) -> (Server, Client) {
    let mut server = Server::start(flags);
    for name in ["root", "ann"] {
        server.answer(server.auth().user_add(AuthUserAddRequest {
            name: name.into(),
            password: format!("{name}-password"),
            ..Default::default()
        }));
        server.answer(server.auth().role_add(AuthRoleAddRequest { name: name.into() }));
        server.answer(
            server.auth().user_grant_role(AuthUserGrantRoleRequest { user: name.into(), role: name.into() }),
        );
    }
    for (perm_type, key) in [(BOTH, "mine"), (READ, "read"), (WRITE, "write")] {
        let perm = Some(Permission { perm_type, key: key.into(), range_end: "".into() });
        server.answer(
            server.auth().role_grant_permission(AuthRoleGrantPermissionRequest { name: "ann".into(), perm }),
        );
    }
    server.answer(server.auth().auth_enable(AuthEnableRequest {}));
    let ann = server.as_user("ann", "ann-password").unwrap();
    *server = server.as_user("root", "root-password").unwrap();
    (server, ann)
}

#[test]
fn nothing_forbidden_hides_in_a_transaction() {
    for flags in [&["--etcd-version=3.7"], &["--etcd-version=3.5"], &["--etcd-version=3.4"]] {
        let (server, ann) = guarded(flags);
        let lease = server.answer(server.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
        server.answer(server.kv().put(PutRequest { lease, ..put("secret", "v") }));
        let compare = TxnRequest {
            compare: vec![Compare { key: "secret".into(), ..Default::default() }],
            ..Default::default()
        };
        for forbidden in [
            RequestTxn(compare),
            RequestRange(range("secret", "")),
            RequestPut(put("read", "v")),
            RequestDeleteRange(delete("secret", "")),
            RequestPut(PutRequest { prev_kv: true, ..put("write", "v") }),
            RequestDeleteRange(DeleteRangeRequest { prev_kv: true, ..delete("write", "") }),
            RequestPut(PutRequest { lease, ..put("write", "v") }),
        ] {
            let mut hidden = forbidden;
            for depth in 0..4 {
                let TxnRequest { success, .. } = txn([hidden.clone(), RequestPut(put("mine", "v"))]);
                let untaken = TxnRequest { failure: success.clone(), ..Default::default() };
                assert_refused(ann.wait(ann.kv().txn(untaken)), PermissionDenied);
                assert_refused(
                    ann.wait(ann.kv().txn(TxnRequest { success, ..Default::default() })),
                    PermissionDenied,
                );
                let inner = txn([hidden]);
                hidden = RequestTxn(if depth % 2 == 0 {
                    inner
                } else {
                    TxnRequest { failure: inner.success, ..Default::default() }
                });
            }
        }
        assert_eq!(server.revision(), 2);
    }
}

#[test]
fn a_previous_value_needs_the_right_to_read() {
    let (_server, ann) = guarded(&[]);
    ann.answer(ann.kv().put(put("write", "v")));
    assert_refused(
        ann.wait(ann.kv().put(PutRequest { prev_kv: true, ..put("write", "v") })),
        PermissionDenied,
    );
    assert_refused(
        ann.wait(ann.kv().delete_range(DeleteRangeRequest { prev_kv: true, ..delete("write", "") })),
        PermissionDenied,
    );
}

#[test]
fn a_lease_is_as_guarded_as_its_keys() {
    let (server, ann) = guarded(&[]);
    let id = ann.answer(ann.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    ann.renew(id, PATIENCE).unwrap();
    server.answer(server.kv().put(PutRequest { lease: id, ..put("secret", "v") }));
    assert_refused(ann.wait(ann.kv().put(PutRequest { lease: id, ..put("mine", "v") })), PermissionDenied);
    assert_refused(ann.renew(id, PATIENCE), PermissionDenied);
    assert_refused(ann.wait(ann.lease().lease_revoke(LeaseRevokeRequest { id })), PermissionDenied);
    assert_refused(
        ann.wait(ann.lease().lease_time_to_live(LeaseTimeToLiveRequest { id, keys: true })),
        PermissionDenied,
    );
    assert_refused(ann.wait(ann.lease().lease_leases(LeaseLeasesRequest {})), PermissionDenied);
    ann.answer(ann.lease().lease_time_to_live(LeaseTimeToLiveRequest { id, keys: false }));
}

fn calls_for_any_user(client: &Client) -> Vec<Result<(), Status>> {
    vec![
        client.wait(client.cluster().member_list(MemberListRequest::default())).map(drop),
        client.wait(client.maintenance().status(StatusRequest {})).map(drop),
        client.wait(client.maintenance().alarm(AlarmRequest::default())).map(drop),
        client.wait(client.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 4 })).map(drop),
        client
            .wait(client.lease().lease_time_to_live(LeaseTimeToLiveRequest { id: 4, keys: false }))
            .map(drop),
        client.wait(client.lease().lease_leases(LeaseLeasesRequest {})).map(drop),
        client.renew(4, PATIENCE).map(drop),
        client.wait(client.lease().lease_revoke(LeaseRevokeRequest { id: 4 })).map(drop),
    ]
}

fn calls_for_root(client: &Client) -> Vec<Result<(), Status>> {
    let peer_ur_ls = vec!["http://127.0.0.1:1".to_owned()];
    vec![
        client.wait(client.kv().compact(CompactionRequest { revision: 1, physical: false })).map(drop),
        client.wait(client.maintenance().alarm(AlarmRequest { action: 1, member_id: 1, alarm: 1 })).map(drop),
        client.wait(client.maintenance().defragment(DefragmentRequest {})).map(drop),
        client.wait(client.maintenance().snapshot(SnapshotRequest {})).map(drop),
        client.wait(client.maintenance().hash(HashRequest {})).map(drop),
        client.wait(client.maintenance().hash_kv(HashKvRequest::default())).map(drop),
        client.wait(client.maintenance().move_leader(MoveLeaderRequest::default())).map(drop),
        client.wait(client.maintenance().downgrade(DowngradeRequest::default())).map(drop),
        client
            .wait(
                client
                    .cluster()
                    .member_add(MemberAddRequest { peer_ur_ls: peer_ur_ls.clone(), is_learner: true }),
            )
            .map(drop),
        client.wait(client.cluster().member_update(MemberUpdateRequest { id: 1, peer_ur_ls })).map(drop),
        client.wait(client.cluster().member_remove(MemberRemoveRequest { id: 1 })).map(drop),
        client.wait(client.cluster().member_promote(MemberPromoteRequest { id: 1 })).map(drop),
        client.wait(client.auth().user_list(AuthUserListRequest {})).map(drop),
        client.wait(client.auth().auth_disable(AuthDisableRequest {})).map(drop),
    ]
}

#[test]
fn each_call_asks_for_the_rank_that_it_needs() {
    let (server, ann) = guarded(&[]);
    let nobody = Client::of(&server.member);
    for outcome in calls_for_any_user(&nobody).into_iter().chain(calls_for_root(&nobody)) {
        assert_refused(outcome, UserEmpty);
    }
    assert!(nobody.answer(nobody.auth().auth_status(AuthStatusRequest {})).enabled);
    for outcome in calls_for_any_user(&ann) {
        outcome.unwrap();
    }
    for outcome in calls_for_root(&ann) {
        assert_refused(outcome, PermissionDenied);
    }
}

#[test]
fn a_right_to_one_key_is_none_to_watch_from_it_onward() {
    let (_server, ann) = guarded(&[]);
    assert!(!Watch::open(&ann, watch("read", "", 0)).1.canceled);
    let (_, refused) = Watch::open(&ann, watch("read", "\0", 0));
    assert_eq!(
        refused.cancel_reason,
        "rpc error: code = PermissionDenied desc = etcdserver: permission denied"
    );
}

#[test]
fn rights_hold_under_an_alarm_and_after_a_restart() {
    let (server, _) = guarded(&["--snapshot-count=5"]);
    let id = server.answer(server.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    server.answer(server.kv().put(PutRequest { lease: id, ..put("secret", "v") }));
    server.answer(server.maintenance().alarm(AlarmRequest { action: 1, member_id: 1, alarm: 1 }));
    let server = server.kill_and_restart();
    let ann = server.as_user("ann", "ann-password").unwrap();
    assert_refused(ann.wait(ann.kv().delete_range(delete("secret", ""))), PermissionDenied);
    assert_refused(ann.wait(ann.lease().lease_revoke(LeaseRevokeRequest { id })), PermissionDenied);
    assert_refused(ann.wait(ann.auth().auth_disable(AuthDisableRequest {})), PermissionDenied);
    ann.answer(ann.kv().delete_range(delete("mine", "")));
}

#[test]
fn no_token_outlives_the_password_that_got_it() {
    let (server, _) = guarded(&[]);
    let other = Client::of(&server.member);
    for round in 0..20 {
        let old = if round == 0 { "ann-password".to_owned() } else { format!("password-{}", round - 1) };
        let change = AuthUserChangePasswordRequest {
            name: "ann".into(),
            password: format!("password-{round}"),
            ..Default::default()
        };
        // The racing thread may get no token at all, so one is taken beforehand.
        let earlier = other.as_user("ann", &old).unwrap();
        let mut logins = std::thread::scope(|scope| {
            let racing =
                scope.spawn(|| std::iter::from_fn(|| other.as_user("ann", &old).ok()).collect::<Vec<_>>());
            server.answer(server.auth().user_change_password(change));
            racing.join().unwrap()
        });
        logins.push(earlier);
        for ann in logins.iter() {
            assert_refused(ann.wait(ann.kv().range(range("mine", ""))), Refusal::InvalidAuthToken);
        }
    }
}

#[test]
fn passwords_reach_neither_the_log_nor_the_disk() {
    let (mut server, _) = guarded(&["--log-level=debug", "--warning-unary-request-duration=1ns"]);
    assert_refused(server.as_user("ann", "wrong-password"), Refusal::AuthFailed);
    server.member.stop();
    let mut written = tree_contents(server.member.data_dir());
    written.insert("log".into(), server.member.log().into_bytes());
    for (path, bytes) in written {
        let used = bytes.iter().rposition(|byte| *byte != 0).unwrap_or(0);
        assert!(!String::from_utf8_lossy(&bytes[..used]).contains("-password"), "{}", path.display());
    }
}

#[test]
fn a_grant_of_no_keys_is_refused() {
    let (server, _) = guarded(&[]);
    for (key, range_end) in [("", ""), ("b", "a"), ("a", "a")] {
        let perm = Some(Permission { perm_type: READ, key: key.into(), range_end: range_end.into() });
        let granted = server.wait(
            server.auth().role_grant_permission(AuthRoleGrantPermissionRequest { name: "ann".into(), perm }),
        );
        assert_refused(granted, Refusal::InvalidAuthManagement);
    }
}

#[test]
fn users_of_a_real_data_dir_log_in_with_their_old_passwords() {
    let fixture = Fixture::unpack("etcd-3.6");
    let server = Server::on(Member::on(fixture.data_dir()), &[]);
    assert_refused(server.everything(0), UserEmpty);
    assert_refused(server.as_user("app", "rootpw"), Refusal::AuthFailed);
    assert_refused(server.as_user("app", "apppw").unwrap().everything(0), PermissionDenied);
    assert!(server.as_user("root", "rootpw").unwrap().everything(0).unwrap().count > 100);
}

#[test]
fn a_login_reads_no_further_than_bcrypt_does() {
    let (server, _) = guarded(&[]);
    let password = "p".repeat(72);
    let change = AuthUserChangePasswordRequest {
        name: "ann".into(),
        password: password.clone(),
        ..Default::default()
    };
    server.answer(server.auth().user_change_password(change));
    assert!(server.as_user("ann", &(password.clone() + &"é".repeat(100_000))).is_ok());
    assert!(server.as_user("ann", &password[1..]).is_err());
}
