//! Tests that the codecs give etcd's exact bytes, read back what they write, and refuse malformed input.

use prost::Message;
use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::{AuthEnableRequest, Compare, PutRequest, TxnRequest};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::logpb::{LoggedRequest, RequestHeader, SetVersion, V2Request};
use retcd_formats::raftpb::EntryType;
use retcd_formats::*;
use retcd_formats::{LeaseId, LogIndex, Term};

fn member(id: u64) -> Member {
    Member { id: MemberId(id), peer_urls: vec![format!("http://h{id}:2380")], ..Member::default() }
}

#[test]
fn the_default_member_gets_etcds_well_known_ids() {
    let member = MemberId::derive(&["http://localhost:2380".to_owned()], "etcd-cluster");
    assert_eq!(member.to_string(), "8e9e05c52164694d");
    assert_eq!(ClusterId::derive([member]).to_string(), "cdf818194e3a8c32");
}

#[test]
fn request_ids_keep_their_member_prefix_when_the_counter_wraps() {
    let ids = RequestIds::new(MemberId(0xabcd_1234), u64::MAX);
    assert_eq!(ids.next(), 0x1234_ffff_ffff_ff01);
    assert!((0..300).all(|_| ids.next() >> 48 == 0x1234));
}

#[test]
fn member_json_is_gos() {
    let attributes = Attributes { name: "a<&>".to_owned(), client_urls: vec!["u".to_owned()] };
    let full = Member { is_learner: true, attributes, ..member(u64::MAX) };
    let json = go_json::to_string(&full);
    let expected = r#"{"id":18446744073709551615,"peerURLs":["http://h18446744073709551615:2380"],"isLearner":true,"name":"a\u003c\u0026\u003e","clientURLs":["u"]}"#;
    assert_eq!(json, expected);
    assert_eq!(go_json::parse::<Member>("member", json.as_bytes()).unwrap(), full);
}

#[test]
fn membership_changes_round_trip() {
    let promote = MemberChange::Promote(MemberId(7));
    assert_eq!(
        promote.to_conf_change(1, Dialect::Gogo).context(),
        br#"{"id":7,"peerURLs":null,"isPromote":true}"#
    );
    let update = MemberChange::Update { id: MemberId(7), peer_urls: vec!["u".to_owned()] };
    let learner = MemberChange::Add(Member { is_learner: true, ..member(7) });
    for change in [promote, update, learner, MemberChange::Add(member(7)), MemberChange::Remove(MemberId(7))]
    {
        assert_eq!(MemberChange::parse(&change.to_conf_change(1, Dialect::Google)).unwrap(), change);
    }
}

#[test]
fn the_header_follows_a_put_and_precedes_an_auth_request() {
    let header = Some(RequestHeader { id: 1, ..Default::default() });
    let put = Some(StoreRequest::Put(PutRequest { key: "k".into(), ..Default::default() }));
    let put = LoggedRequest { header: header.clone(), store_request: put, ..Default::default() };
    assert_eq!(Dialect::Gogo.encode_request(&put), b"\x22\x03\x0a\x01k\xa2\x06\x02\x08\x01");
    let enable = LoggedRequest {
        header,
        admin_request: Some(AdminRequest::AuthEnable(AuthEnableRequest {})),
        ..Default::default()
    };
    assert_eq!(Dialect::Gogo.encode_request(&enable), b"\xa2\x06\x02\x08\x01\xc2\x3e\x00");
}

#[test]
fn the_dialects_differ_in_zeros_and_in_the_place_of_a_oneof() {
    let entry = |dialect: Dialect| {
        dialect.entry(EntryType::EntryNormal, Term(2), LogIndex(3), Default::default()).encode_to_vec()
    };
    assert_eq!(entry(Dialect::Gogo), b"\x08\x00\x10\x02\x18\x03");
    assert_eq!(entry(Dialect::Google), b"\x10\x02\x18\x03");

    let compare =
        Compare { range_end: "z".into(), target_union: Some(TargetUnion::Version(0)), ..Default::default() };
    let txn = TxnRequest { compare: vec![compare], ..Default::default() };
    let request = LoggedRequest { store_request: Some(StoreRequest::Txn(txn)), ..Default::default() };
    assert_eq!(Dialect::Gogo.encode_request(&request), b"\x32\x08\x0a\x06\x20\x00\x82\x04\x01z");
    assert_eq!(Dialect::Google.encode_request(&request), b"\x32\x08\x0a\x06\x82\x04\x01z\x20\x00");
}

#[test]
fn a_bare_v2_request_is_recognised() {
    let set = AdminRequest::ClusterVersionSet(SetVersion { version: "3.4.0".to_owned() });
    let data = V2Request::from_admin(9, &set).unwrap().encode_to_vec();
    let entry = Dialect::Gogo.entry(EntryType::EntryNormal, Term(1), LogIndex(1), data.into());
    let Payload::V2(request) = Payload::decode(&entry).unwrap() else { panic!("not taken for v2") };
    assert_eq!((request.id(), request.to_admin().unwrap()), (9, Some(set)));
    assert!(
        Payload::decode(&Dialect::Gogo.entry(
            EntryType::EntryNormal,
            Term(1),
            LogIndex(1),
            "\x22\x7f".into()
        ))
        .is_err()
    );
}

#[test]
fn the_v2_store_keeps_the_membership_and_carries_user_keys() {
    let learner = Member { is_learner: true, ..member(2) };
    let membership = Membership {
        removed: (3..1500).map(MemberId).collect(),
        version: Some(EtcdVersion::V3_5.version()),
        ..Membership::of([member(1), learner])
    };
    let keys = r#"{"Path":"/1","Children":{"k":{"Path":"/1/k","Value":"v","Children":null}}}"#;
    let old = format!(r#"{{"Root":{{"Path":"/","Children":{{"1":{keys}}}}},"CurrentIndex":4000}}"#);
    let (_, user_data) = v2store::parse(old.as_bytes()).unwrap();
    let json = v2store::encode(&membership, &user_data);
    assert!(json.contains(r#""k":{"Path":"/1/k","#) && json.contains(r#""CurrentIndex":4000"#));
    assert_eq!(v2store::parse(json.as_bytes()).unwrap(), (membership.clone(), user_data));
    assert!(
        v2store::parse(v2store::encode(&membership, &Default::default()).as_bytes()).unwrap().1.is_empty()
    );
    assert!(v2store::parse(b"{}").is_err());
}

#[test]
fn a_stored_key_value_has_prosts_bytes_and_no_prefix_of_a_field_parses() {
    let row = KeyValueRef {
        key: b"k",
        create_revision: Revision(300),
        mod_revision: Revision(301),
        version: 2,
        value: &[7; 200],
        lease: LeaseId(-5),
    };
    let mut bytes = Vec::new();
    row.encode(&mut bytes);
    assert_eq!(bytes.len(), row.encoded_len());
    assert_eq!(mvccpb::KeyValue::decode(&*bytes).unwrap().encode_to_vec(), bytes);
    assert_eq!(KeyValueRef::parse(&bytes).unwrap(), row);
    let whole_fields = (0..=bytes.len()).filter(|&len| KeyValueRef::parse(&bytes[..len]).is_ok()).count();
    assert_eq!(whole_fields, 7);
}

#[test]
fn row_keys_are_checked() {
    let key = RowKey { revision: RowRevision { main: Revision(9), sub: 1 }, tombstone: true };
    assert_eq!(RowKey::parse(&key.encode()).unwrap(), key);
    for bad in [&key.encode()[..16], &[b'_'; 19], &[b'_'; 18], &RowRevision::first_of(Revision(-1)).encode()]
    {
        assert!(RowKey::parse(bad).is_err());
    }
}

#[test]
fn prefixes_end_where_etcd_says() {
    assert_eq!(prefix_end(b"a\xff"), b"b");
    assert_eq!(prefix_end(b"\xff"), b"\0");
    assert!(KeyRange::new(b"a", b"\0").contains(b"z") && !KeyRange::new(b"a", b"").contains(b"a\0"));
}

#[test]
fn a_release_has_the_rules_of_its_patch_level() {
    let rules = |text: &str| text.parse::<Release>().unwrap().apply_rules();
    let checks_nested = ["3.4.23", "3.5.27", "3.5.28", "3.6.8", "3.6.9+vendor", "3.7.0-rc.0", "3.8.0"]
        .map(|release| rules(release).checks_nested_permissions);
    assert_eq!(checks_nested, [false, false, true, false, true, true, true]);
    assert!(["3.6", "3.6.x", "3.6.5.1", ""].iter().all(|text| text.parse::<Release>().is_err()));
    let oldest =
        |text: &str| text.parse::<Release>().unwrap().oldest_tested_if_older().map(|it| it.to_string());
    assert_eq!([oldest("3.5.16"), oldest("3.5.21")], [Some("3.5.21".to_owned()), None]);
}

#[test]
fn each_version_announces_its_newest_tested_release() {
    for version in &EtcdVersion::ALL[1..] {
        assert_eq!(version.announced(), version.tested_releases().end().to_string());
    }
}
