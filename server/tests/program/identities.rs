//! The member takes a caller's identity from its certificate, also in a resumed session and by reverse DNS.

use std::fs;
use std::io;

use retcd_client::{Client, Tls};
use retcd_formats::Refusal;
use retcd_testkit::tls::{Credential, Offer, Spec};
use retcd_testkit::{Dns, DnsRecord, Member, http, wait_until};

use crate::like_etcd::{PASSWORD, enable_auth, flag, start};

fn authority() -> Credential {
    Credential::self_signed(&Spec::authority("ca"))
}

async fn client(member: &Member, ca: &Credential, common_name: &str) -> Client {
    let caller = ca.issue(&Spec::leaf(common_name));
    let tls = Tls::new().ca_file(&ca.cert_file).identity_files(&caller.cert_file, &caller.key_file);
    Client::builder([member.client_url()]).tls(tls).connect().await.unwrap()
}

#[test]
fn a_session_ends_with_a_revocation_a_new_authority_or_an_expiry() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    let [crl_file, ca_file] = ["crl", "trusted-ca.pem"].map(|name| member.scratch().join(name));
    fs::write(&crl_file, ca.revocation_list(&[], false)).unwrap();
    start(&mut member, &[&flag("client-crl-file", &crl_file)]);
    for is_only_tls12 in [false, true] {
        let offer = Offer { is_only_tls12, ..Offer::default() };
        let resuming = |caller: &Credential| {
            let client = offer.client(Some(caller));
            client.get(member.client_address(), "/version").unwrap();
            assert!(client.get(member.client_address(), "/version").unwrap().is_resumed);
            client
        };
        let lost = ca.issue(&Spec::leaf("lost"));
        let client = resuming(&lost);
        fs::write(&crl_file, ca.revocation_list(&[&lost], false)).unwrap();
        assert!(client.get(member.client_address(), "/version").is_err());

        let client = resuming(&ca.issue(&Spec::leaf("a")));
        fs::write(&ca_file, authority().pem()).unwrap();
        assert!(client.get(member.client_address(), "/version").is_err());
        fs::write(&ca_file, ca.pem()).unwrap();

        let client = resuming(&ca.issue(&Spec { days: -1..0, delay_secs: 4, ..Spec::leaf("brief") }));
        wait_until("the certificate is refused", || client.get(member.client_address(), "/version").err());
    }
}

/// The gateway refuses a caller with a common name while auth is on, which shows whether the member knows the name.
#[test]
fn a_resumed_session_keeps_its_common_name() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    enable_auth(&member);
    let client = Offer::default().client(Some(&ca.issue(&Spec::leaf("root"))));
    for is_resumed in [false, true] {
        let answer = client.get(member.client_address(), "/v3/kv/range").unwrap();
        assert!(answer.is_resumed == is_resumed && answer.text.contains("CommonName"), "{}", answer.text);
    }
}

#[tokio::test]
async fn a_certificate_without_a_common_name_is_a_login_without_permissions() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    enable_auth(&member);
    let nameless = client(&member, &ca, "").await;
    nameless.status().await.unwrap();
    nameless.member_list().await.unwrap();
    assert_eq!(nameless.put("a", "b").await.unwrap_err().refusal(), Some(Refusal::PermissionDenied));
    assert_eq!(nameless.user_list().await.unwrap_err().refusal(), Some(Refusal::UserEmpty));
}

#[tokio::test]
async fn a_client_with_a_certificate_and_a_password_logs_in_once_auth_is_on() {
    let ca = authority();
    let mut member = Member::new();
    let own = ca.equip(&mut member);
    start(&mut member, &[]);
    let tls = Tls::new().ca_file(&ca.cert_file).identity_files(&own.cert_file, &own.key_file);
    let root =
        Client::builder([member.client_url()]).tls(tls).user("root", PASSWORD).connect().await.unwrap();
    root.put("a", "before").await.unwrap();
    enable_auth(&member);
    root.put("a", "after").await.unwrap();
}

#[tokio::test]
async fn writes_under_a_certificate_outlast_changes_to_accounts() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    enable_auth(&member);
    let root = client(&member, &ca, "root").await;
    for round in 0..50 {
        // The put is proposed under the auth revision that the change before it is about to end.
        let role = format!("role{round}");
        let (added, put) = tokio::join!(root.role_add(&role), root.put("a", "b"));
        added.unwrap();
        put.unwrap();
    }
    assert_eq!(root.get("a").await.unwrap().kvs[0].version, 50);
}

#[tokio::test]
async fn any_of_a_peers_reverse_names_may_match_a_wildcard() {
    let names = ["pod.first.test", "pod.second.test", "pod.third.test"];
    let dns =
        Dns::with_records(names.map(|name| ("77.0.0.127.in-addr.arpa", DnsRecord::Pointer(name.into()))));
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    member.set_variable("RETCD_DNS_SERVERS", &dns.address().to_string());
    start(&mut member, &[]);
    for (name, is_admitted) in [("*.first.test", true), ("*.second.test", true), ("*.fourth.test", false)] {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.77:0".parse().unwrap()).unwrap();
        let socket = socket.connect(member.peer_address()).await.unwrap().into_std().unwrap();
        socket.set_nonblocking(false).unwrap();
        let caller = ca.issue(&Spec { names: vec![name], ..Spec::leaf("peer") });
        let secured: io::Result<_> = Offer::default().secure(socket, Some(&caller));
        let answer = secured.and_then(|secured| http::send(Box::new(secured), "GET /version", &[], ""));
        assert_eq!(answer.is_ok(), is_admitted, "{name}");
    }
    member.wait_for_log("pod.third.test");
}
