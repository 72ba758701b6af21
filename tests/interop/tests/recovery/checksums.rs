//! Shows that `check` and `repair` use the page checksums of a dir that retcd has run on, and do not hold
//! them against a dir that etcd has run on since.

use retcd_interop::start;
use retcd_testkit::{for_seeds, peer, program};

use crate::damage::Files;
use crate::specimen::{Log, Specimen};
use crate::utl;

#[test]
fn checksums_count_only_until_etcd_has_run() {
    for_seeds(1, |rng| {
        let specimen = Specimen::grow("3.6", rng);
        let after_retcd = || {
            let mut member = specimen.copy(Log::Whole);
            start(&mut member, &program("retcd"), "3.6", &[]);
            member.stop();
            member
        };

        let mut damaged = after_retcd();
        let dir = damaged.data_dir().to_owned();
        Files::of(&damaged).alter_value();
        let check = utl("check", &dir, "", &[]).exits(1);
        assert_eq!(check.codes("findings"), ["db-checksum"]);
        assert!(check.json["findings"][0]["what"].as_str().unwrap().contains(r#""/late/"#), "{check:#?}");
        assert_eq!(check.json["retcd_heals"], false);
        damaged.spawn(&program("retcd"), &[]);
        assert!(!damaged.wait_exit().success());
        let repair = utl("repair", &dir, "--output-dir", &[&damaged.scratch().join("new")]).exits(0);
        assert!(repair.codes("losses").is_empty(), "{repair:#?}");
        repair.swap_in();
        specimen.serve(&mut damaged).assert_same_data(&specimen.served, "after the repair");

        let mut sound = after_retcd();
        assert_ne!(utl("check", sound.data_dir(), "", &[]).exits(0).json["page_checksums"], "absent");
        start(&mut sound, &peer("3.6", "etcd"), "3.6", &[]);
        sound.stop();
        let check = utl("check", sound.data_dir(), "", &[]).exits(0);
        assert!(check.codes("findings").is_empty() && check.json["page_checksums"] == "absent", "{check:#?}");
    });
}
