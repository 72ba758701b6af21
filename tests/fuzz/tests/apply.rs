//! Applies seeded random entries, none of which may stop a member.

use retcd_testkit::for_seeds;

#[test]
fn no_entry_that_etcd_can_log_stops_apply() {
    let mut revisions = 0;
    let mut contested = 0;
    for_seeds(60, |rng| {
        let choices = Vec::from_iter(std::iter::repeat_with(|| rng.u8(..)).take(4000));
        let applied = retcd_fuzz::apply_log(&choices);
        revisions += applied.revision - 1;
        contested += applied.contested;
    });
    assert!(revisions > 0 && contested > 0, "{revisions} revisions, and {contested} contested entries");
}
