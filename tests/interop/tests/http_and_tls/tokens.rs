//! Shows that etcd and retcd accept the JSON Web Tokens that the other has signed.

use retcd_testkit::tls::{Credential, KeyKind, Spec, pem};
use retcd_testkit::{Member, peer, program};
use serde_json::json;

use crate::like_etcd::{answer, call, enable_auth, log_in};

#[test]
fn each_accepts_the_others_tokens_with_every_method() {
    let key = |key| Credential::self_signed(&Spec { key, ..Spec::leaf("signer") });
    let [small_rsa, rsa, p256, p384, p521, ed25519] = [
        KeyKind::Rsa(1024),
        KeyKind::Rsa(2048),
        KeyKind::P256,
        KeyKind::P384,
        KeyKind::P521,
        KeyKind::Ed25519,
    ]
    .map(key);
    let on_rsa = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "HS256", "HS384", "HS512"]
        .map(|method| (method, &rsa));
    let others = [
        ("RS256", &small_rsa),
        ("PS384", &small_rsa),
        ("ES256", &p256),
        ("ES384", &p384),
        ("ES512", &p521),
        ("EdDSA", &ed25519),
    ];
    for (method, own) in on_rsa.into_iter().chain(others) {
        let mut members = Member::cluster(2);
        for (member, program) in members.iter_mut().zip([crate::server(), program("retcd")]) {
            std::fs::write(member.scratch().join("public"), pem("PUBLIC KEY", &own.key.public_der()))
                .unwrap();
            let tokens = format!(
                "--auth-token=jwt,sign-method={method},pub-key=public,priv-key={}",
                own.key_file.display()
            );
            member.spawn(
                &program,
                &[&tokens, "--bcrypt-cost=4", "--heartbeat-interval=50", "--election-timeout=500"],
            );
        }
        for member in &mut members {
            member.wait_ready();
        }
        enable_auth(&members[0]);
        for (issuer, other) in [(&members[0], &members[1]), (&members[1], &members[0])] {
            let token = log_in(issuer);
            // A login there also shows that it has applied all that came before.
            log_in(other);
            answer(other, &token, "kv/put", json!({"key": "YQ=="}));
            let altered = token.replacen(".eyJ", ".IHsi", 1);
            assert_eq!(call(other, &altered, "kv/put", json!({"key": "YQ=="})).0, 401, "{method}");
        }
    }
}

/// etcd 3.4 signs with another length of salt than later versions do.
#[test]
fn a_pss_token_of_etcd_3_4_outlives_the_swap() {
    let own = Credential::self_signed(&Spec { key: KeyKind::Rsa(2048), ..Spec::leaf("signer") });
    let mut member = Member::new();
    member.add_flags(&[&format!("--auth-token=jwt,sign-method=PS256,priv-key={}", own.key_file.display())]);
    member.start(&peer("3.4", "etcd"), &[]);
    enable_auth(&member);
    let token = log_in(&member);
    member.stop();
    member.start(&program("retcd"), &[]);
    answer(&member, &token, "kv/put", json!({"key": "YQ=="}));
}
