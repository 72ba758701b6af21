//! Keeps docs/configuration.md in step with the flags.

#[test]
fn the_reference_page_is_the_table() {
    let path = retcd_testkit::project_root().join("docs/configuration.md");
    if std::env::var_os("RETCD_BLESS").is_some() {
        std::fs::write(&path, retcd_config::reference_page()).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == retcd_config::reference_page();
    assert!(is_current, "docs/configuration.md is stale: run RETCD_BLESS=1 cargo test -p retcd-config");
}

#[test]
fn every_old_flag_on_the_page_is_taken_with_a_warning() {
    let page = retcd_config::reference_page();
    let rows = page.split_once("## Old flags").unwrap().1.lines();
    let flags: Vec<_> = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();
    assert!(flags.len() > 40);
    for flag in flags {
        let parsed = ["0", "1s"].iter().find_map(|text| crate::parse(&format!("{flag}={text}")).ok());
        assert!(parsed.expect(flag).warnings[0].starts_with(flag));
    }
}
