//! Runs libFuzzer on the target that `RETCD_FUZZ` names. Its samples are put into the dir `RETCD_CORPUS`
//! first.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use retcd_fuzz::{FuzzTarget, TARGETS};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let [name, corpus] =
        ["RETCD_FUZZ", "RETCD_CORPUS"].map(|name| std::env::var(name).expect("use tests/fuzz/run"));
    let target = TARGETS.into_iter().find(|target| target.name == name).expect("a target of that name");
    for (number, sample) in (target.samples)().iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("sample-{number}")), sample).expect("a corpus dir");
    }
    target
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |bytes: &[u8]| {
    (TARGET.accepts)(bytes);
});
