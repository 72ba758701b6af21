//! retcd beside the real programs that `tests/peers/install` builds.

/// Makes a test of each function for each etcd version, named like `v3_5::function`.
macro_rules! for_each_version {
    ($($test:ident),* $(,)?) => {
        for_each_version!(v3_4 = "3.4": $($test),*);
        for_each_version!(v3_5 = "3.5": $($test),*);
        for_each_version!(v3_6 = "3.6": $($test),*);
        for_each_version!(v3_7 = "3.7": $($test),*);
    };
    ($module:ident = $version:literal: $($test:ident),*) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test($version);
            })*
        }
    };
}

mod backup;
mod flags;
mod handover;
mod harness;
mod locks;
