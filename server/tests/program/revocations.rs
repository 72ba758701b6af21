//! A file may hold several revocation lists. Either all of them count, or the file is refused.

use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec, pem};
use retcd_tls::verify_client_chain;

use crate::like_etcd::{admits, flag, start};

#[test]
fn every_list_in_the_file_counts() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    let [first, second, sound] = ["first", "second", "sound"].map(|name| ca.issue(&Spec::leaf(name)));
    let lists = [&first, &second].map(|lost| ca.revocation_list(&[lost], false));
    let [one, two] = lists.each_ref().map(|list| pem("X509 CRL", list));
    let file = member.scratch().join("crl");
    std::fs::write(&file, &one).unwrap();
    ca.equip(&mut member);
    start(&mut member, &[&flag("client-crl-file", &file)]);
    let verdicts = || [&first, &second, &sound].map(|caller| admits(member.client_address(), Some(caller)));

    for contents in [
        format!("{one}{two}").into_bytes(),
        format!("issuer=ca\n{one}\n{}issuer=ca\n{two}", ca.pem()).replace('\n', "\r\n").into_bytes(),
        lists.concat(),
        [&lists.concat()[..], b"\n"].concat(),
    ] {
        std::fs::write(&file, &one).unwrap();
        assert_eq!(verdicts(), [false, true, true]);
        std::fs::write(&file, contents).unwrap();
        assert_eq!(verdicts(), [false, false, true]);
    }
}

#[test]
fn a_file_that_can_be_read_only_in_part_is_refused() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let caller = ca.issue(&Spec::leaf("caller"));
    let [empty, revoking] = [&[][..], &[&caller]].map(|lost| ca.revocation_list(lost, false));
    let [one, two] = [&empty, &revoking].map(|list| pem("X509 CRL", list));
    let verdict = |file: &[u8]| verify_client_chain(&caller.shown, ca.pem().as_bytes(), file);
    assert_eq!(verdict(one.as_bytes()), Ok(()));
    for (file, cause) in [
        (format!("{}{two}", one.trim_end()).into_bytes(), "start of a line"),
        (format!("{one}  {two}").into_bytes(), "start of a line"),
        (format!("{one}{}", &two[..two.len() - 40]).into_bytes(), "cut short"),
        (format!("{one}{}", pem("X509 CRL", &revoking[..50])).into_bytes(), "list 2 is malformed"),
        ([&empty[..], &revoking[..50]].concat(), "damaged"),
    ] {
        let refusal = verdict(&file).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
