//! Members are named wherever an id is taken, and `member replace` checks before it changes anything. The
//! server's tests replace a member of a whole cluster.

use retcd_testkit::Port;

use crate::import::Shell;

#[test]
fn a_member_is_found_by_its_name() {
    let shell = Shell::new(&[]);
    assert!(
        shell
            .ok(&format!("$ctl member update default --peer-urls {}", shell.0.peer_url()))
            .contains("updated")
    );
    assert!(shell.ok("$ctl member promote --wait default").contains("promoted"));
    for (line, expected_code, cause) in [
        ("member remove nobody", 128, "no member has the name or the hex id \"nobody\""),
        ("move-leader nobody", 128, "no member has the name"),
        ("member promote --wait nobody", 128, "no member has the name"),
        ("member promote --wait", 1, "no learner"),
        ("member re abc", 1, "member not found"),
        ("member replace nobody", 128, "--peer-urls"),
        ("member replace default", 1, "only voter"),
    ] {
        let (code, output) = shell.run(&format!("$ctl {line}"));
        assert!(code == expected_code && output.contains(cause), "{line}: {code}: {output}");
    }
}

#[test]
fn a_replacement_resumes_after_either_of_its_steps() {
    let shell = Shell::new(&[]);
    let port = Port::reserve();
    let after_removal = format!("$ctl member replace gone --peer-urls {} 2>/dev/null", port.url());
    let printed = shell.ok(&after_removal);
    assert!(printed.contains("added as learner") && printed.contains("ETCD_NAME=\"gone\""), "{printed}");
    assert_eq!(shell.ok(&after_removal), printed);
    assert_eq!(shell.ok("$ctl member replace gone 2>/dev/null"), printed);

    let (code, output) = shell.run("$ctl member promote --wait gone --command-timeout=1s");
    assert!(code == 1 && output.contains("has not started"), "{output}");
    assert!(shell.run("$ctl member replace default").1.contains("is a learner"));
}
