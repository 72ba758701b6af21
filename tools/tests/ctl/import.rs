//! Shows that `retcdutl export` and `retcdctl import` undo a mistaken delete. The tests run on the server
//! that `crate::server` returns, so that the interop suite can run them on etcd.

use retcd_testkit::{Member, command};

pub struct Shell(pub Member);

impl Shell {
    pub fn new(flags: &[&str]) -> Shell {
        let mut member = Member::new();
        member.start(&crate::server(), flags);
        Shell(member)
    }

    /// The exit code, and both outputs.
    pub fn run(&self, script: &str) -> (i32, String) {
        let mut shell = command("sh".as_ref());
        shell
            .env("ctl", crate::tool("retcdctl"))
            .env("utl", crate::tool("retcdutl"))
            .env("dir", self.0.data_dir());
        shell.env("ETCDCTL_ENDPOINTS", self.0.client_url()).current_dir(self.0.scratch());
        let output = shell.args(["-ec", &format!("exec 2>&1; {script}")]).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8_lossy(&output.stdout).into_owned())
    }

    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        let (code, output) = self.run(script);
        assert_eq!(code, 0, "{script}: {output}");
        output
    }
}

const REVISION: &str = "$($ctl get x -w fields | sed -n 's/\"Revision\" : //p')";

#[test]
fn a_mistaken_delete_is_undone_within_the_members_limits() {
    let shell = Shell::new(&["--max-txn-ops=16", "--max-request-bytes=200000"]);
    shell.ok(
        "$ctl bench put --total 300 --clients 20 --key-space-size 300 --sequential-keys --key-prefix app/",
    );
    shell.ok("for n in 1 2 3 4; do head -c 150000 /dev/urandom | $ctl put app/big$n; done");
    shell.ok(r#"$ctl put "$(printf 'app/\377\t')" ''; $ctl put other 1"#);
    let before = shell.ok("$ctl get --prefix app/ --hex");
    shell.ok(&format!(
        "rev={REVISION}; $ctl del --prefix app/; $utl export $dir --prefix app/ --rev $rev >saved"
    ));
    shell.ok("$ctl put app/00000007 newer");

    let plan =
        "304 of 305 keys.\n      304 new\n        1 kept, though they differ; --overwrite replaces them\n";
    assert_eq!(shell.ok("$ctl import saved --dry-run"), format!("Would write {plan}"));
    assert_eq!(shell.ok("$ctl get --prefix app/"), "app/00000007\nnewer\n");
    assert_eq!(shell.ok("cat saved | $ctl import -"), format!("Wrote {plan}"));
    assert_eq!(shell.ok("$ctl get app/00000007 --print-value-only"), "newer\n");
    assert_eq!(
        shell.ok("$ctl import saved --overwrite -w json"),
        "{\"dry_run\":false,\"created\":0,\"overwritten\":1,\"unchanged\":304,\"kept\":0,\"skipped\":0}\n"
    );
    assert!(shell.ok("$ctl get --prefix app/ --hex") == before);
}

#[test]
fn a_key_keeps_its_lease_or_waits_for_a_decision() {
    let shell = Shell::new(&[]);
    shell.ok("for key in alive gone; do $ctl lease grant 600 | cut -d' ' -f2 >$key; $ctl put $key 1 --lease $(cat $key); done");
    shell.ok(
        "$ctl snapshot save backup; $utl export backup >saved; $ctl del alive; $ctl lease revoke $(cat gone)",
    );
    let keys_of = |lease: &str| shell.ok(&format!("$ctl lease timetolive $(cat {lease}) --keys"));

    assert!(
        shell
            .ok("$ctl import saved")
            .ends_with("1 new\n        1 left out, as their lease is gone; see --lost-leases\n")
    );
    assert!(keys_of("alive").contains("keys([alive])"));
    shell.ok("$ctl import saved --lost-leases regrant --dry-run");
    assert!(shell.ok("$ctl import saved --lost-leases detach").starts_with("Wrote 1 of 2"));
    assert!(keys_of("gone").contains("already expired") && shell.ok("$ctl get gone") == "gone\n1\n");
    shell.ok("$ctl import saved --lost-leases regrant --overwrite");
    assert!(keys_of("gone").contains("TTL(600s)") && keys_of("gone").contains("keys([gone])"));
}

#[test]
fn a_bad_line_stops_the_import_before_it_writes() {
    let shell = Shell::new(&[]);
    for (bad, cause) in [
        (r#"{"key":"Yg==","val"#, "whole line"),
        (r#"{"key":"Yg=="}"#, "missing field `value`"),
        (r#"{"key":"b!","value":""}"#, "not base64"),
        (r#"{"key":"","value":""}"#, "empty"),
        (r#"{"key":"Yg==","value":"","lease":"z"}"#, "hex"),
    ] {
        let good = r#"{"key":"YQ==","value":""}"#;
        let (code, output) =
            shell.run(&format!("printf '%s\\n' '{good}' '' '{bad}' '{good}' | $ctl import -"));
        assert!(code == 3 && output.contains("line 3: ") && output.contains(cause), "{output}");
    }
    assert!(shell.run("head -c 9000000 /dev/zero | $ctl import -").1.contains("line 1: the line is longer"));
    assert_eq!(shell.ok("$ctl get --from-key ''"), "");
}
