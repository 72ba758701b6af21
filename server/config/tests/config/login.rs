//! The settings for healing and rejoining, and the file with the root login.

use retcd_config::RootLogin;

use crate::{assert_refused, assert_warnings, served};

fn login_in(bytes: &[u8]) -> Result<Option<RootLogin>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    served(&format!("RETCD_ROOT_LOGIN_FILE={}", file.path().display())).0.root_login()
}

#[test]
fn a_login_is_read_as_editors_save_it() {
    let utf16 = Vec::from_iter("\u{feff}root:a:b c\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let texts = ["root:a:b c", "root:a:b c\n", "\u{feff}root:a:b c\r\n", "\n root:a:b c\n \n"];
    for bytes in texts.map(str::as_bytes).into_iter().chain([utf16.as_slice()]) {
        let login = login_in(bytes).unwrap().unwrap();
        assert_eq!((login.name.as_str(), login.password.as_str()), ("root", "a:b c"), "{bytes:?}");
    }
}

#[test]
fn a_bad_login_file_is_refused_without_showing_what_it_holds() {
    let long = "root:hunter2".repeat(500);
    let cases: [(&[u8], &str); 7] = [
        (b"\r\n", "is empty"),
        (b"hunter2\n", "no colon"),
        (b":hunter2", "no name"),
        (b"hunter2:\n", "no password"),
        (b"root:\nhunter2\n", "more than one line"),
        (b"root:hunter2\xff", "not UTF-8"),
        (long.as_bytes(), "larger than"),
    ];
    for (bytes, cause) in cases {
        let error = login_in(bytes).err().expect(cause);
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    let dir = tempfile::tempdir().unwrap();
    for (path, cause) in
        [(dir.path().to_owned(), "not a regular file"), (dir.path().join("no"), "cannot read")]
    {
        let (config, _) = served(&format!("--root-login-file={}", path.display()));
        assert!(config.root_login().is_err_and(|error| error.contains(cause)), "{cause}");
    }
}

#[test]
fn healing_is_on_unless_etcds_defaults_are_asked_for_and_rejoining_is_off() {
    let (config, _) = served("");
    assert!(config.self_heal && !config.rejoin);
    let (config, warnings) = served("RETCD_REJOIN=true --etcd-defaults --root-login-file=login");
    assert!(!config.self_heal && config.rejoin);
    assert_warnings(&warnings, &[]);
    assert_warnings(
        &served("--self-heal=false --root-login-file=login").1,
        &["--root-login-file has no effect"],
    );
    assert_refused("--rejoin --force-new-cluster", 1, "--rejoin never founds a cluster");
}
