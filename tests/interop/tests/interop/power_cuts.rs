//! Shows that real etcd starts on what a simulated power cut leaves of retcd's files, and serves all that was
//! committed.

use std::fs::{self, File};
use std::io::Write;

use retcd_interop::Client;
use retcd_sim::CrashPoints;
use retcd_testkit::{Member, for_seeds, peer};

#[test]
fn etcd_serves_all_that_was_committed_before_the_cut() {
    let points = CrashPoints::ALL[0];
    let changes = points.run_uncut().changes;
    for_seeds(20, |rng| {
        let image = points.cut_at(rng.u64(..changes));
        let mut member = Member::new();
        for (path, (size, bytes)) in image.disk.contents() {
            let path = member.data_dir().join(path.strip_prefix("/data").unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let mut file = File::create(path).unwrap();
            file.write_all(&bytes).unwrap();
            file.set_len(size).unwrap();
        }
        member.start(
            &peer(&image.version.to_string(), "etcd"),
            &["--heartbeat-interval=20", "--election-timeout=200"],
        );
        assert_eq!(Client::of(&member).everything(image.revision.0).unwrap().kvs, image.keys);
    });
}
