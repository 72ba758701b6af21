//! Shows that `retcdctl` answers each mistake with the right exit code and cause. No member runs in these
//! tests.

use retcd_testkit::{Port, command};

#[test]
fn each_mistake_has_its_exit_code_and_cause() {
    let port = Port::reserve();
    for (line, expected_code, cause) in [
        ("get a --command-timeout=100ms", 1, "context deadline exceeded (cannot reach 127.0.0.1"),
        ("get a --nonsense", 1, "--nonsense"),
        ("get a --dial-timeout 5", 1, "unit"),
        ("get a --endpoints=127.0.0.1:1", 1, "ETCDCTL_ENDPOINTS is shadowed"),
        ("snapshot nonsense", 1, "nonsense"),
        ("member nonsense", 1, "nonsense"),
        ("lease list --command-timeout=100ms", 2, "cannot reach"),
        ("lease list surplus --command-timeout=100ms", 2, "\"surplus\" is ignored"),
        ("put greeting hello world", 128, "unexpected argument 'world'"),
        ("txn", 3, "empty line"),
        ("-wyaml get a", 4, "table"),
        ("snapshot save /no/such/dir/file", 5, "cannot write"),
        ("import /no/such/file", 6, "/no/such/file"),
        ("get a --cert=a.pem", 128, "together"),
        ("get a --cacert=/no/such/file", 128, "/no/such/file"),
        ("member promote", 128, "name or id"),
        ("member replace m --peer-urls a:1", 128, "--peer-urls: URL scheme"),
        ("get a --sort-by size", 4, "KEY, VALUE"),
        ("get a --min-mod-rev 5 --max-mod-rev 4", 4, "--min-mod-rev"),
        ("get", 128, "expected a key"),
        ("get a b --prefix=true", 128, "one key"),
        ("get a --count-only", 128, "fields"),
        ("del a --prefix --from-key", 128, "exclude"),
        ("get a --rev 1 --rev 2", 128, "--rev is given more than once"),
        ("del a --prefix --prefix=false", 128, "--prefix is given more than once"),
        ("--user a:b get a --user c:d", 128, "--user is given more than once"),
        ("member add m --peer-urls http://a:1 --peer-urls http://b:1", 128, "--peer-urls is given"),
        ("snapshot restore db --name a --name b", 128, "--name is given more than once"),
        ("get a --rev 1 --rev=1 --command-timeout=9s --command-timeout=100ms", 1, "the last one counts"),
        ("put a", 128, "standard input"),
        ("put a b --lease xyz", 128, "hex"),
    ] {
        let mut ctl = command(env!("CARGO_BIN_EXE_retcdctl").as_ref());
        let output =
            ctl.env("ETCDCTL_ENDPOINTS", port.address().to_string()).args(line.split(' ')).output().unwrap();
        let err = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(expected_code), "{line}: {err}");
        assert!(output.stdout.is_empty() && err.contains("Error: ") && err.contains(cause), "{line}: {err}");
    }
}

#[test]
fn endpoints_add_up_from_both_sides_of_the_command() {
    let ports = [(); 3].map(|()| Port::reserve());
    let [a, b, c] = ports.each_ref().map(|port| format!("--endpoints={}", port.address()));
    let mut ctl = command(env!("CARGO_BIN_EXE_retcdctl").as_ref());
    let output = ctl.args([&a, "snapshot", &b, "save", "file", &c]).output().unwrap();
    let expected = format!("{:?}", ports.each_ref().map(|port| port.address().to_string()));
    assert!(String::from_utf8_lossy(&output.stderr).contains(&expected), "{output:?}");
}

#[test]
fn a_save_leaves_the_file_of_another_alone() {
    let dir = tempfile::tempdir().unwrap();
    let port = Port::reserve();
    let part = dir.path().join("backup.db.part");
    std::fs::write(&part, "half of it").unwrap();
    let other = std::fs::File::open(&part).unwrap();
    other.lock().unwrap();
    let mut ctl = command(env!("CARGO_BIN_EXE_retcdctl").as_ref());
    ctl.env("ETCDCTL_ENDPOINTS", port.address().to_string());
    let output = ctl.args(["snapshot", "save"]).arg(dir.path().join("backup.db")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("another save is writing"), "{output:?}");
    assert_eq!(std::fs::read_to_string(&part).unwrap(), "half of it");
}

#[test]
fn a_command_that_needs_no_cluster_reads_no_variable() {
    let mut ctl = command(env!("CARGO_BIN_EXE_retcdctl").as_ref());
    ctl.env("ETCDCTL_CACERT", "a").env("ETCDCTL_DIAL_TIMEOUT", "3");
    let output = ctl.args(["--cacert", "a", "snapshot", "status", "/no/such/file"]).output().unwrap();
    let err = String::from_utf8(output.stderr).unwrap();
    assert!(err.contains("/no/such/file"), "{err}");
}
