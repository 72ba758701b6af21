//! Clusters of retcd, of real etcd, and of both.

/// Makes a test of each function for each etcd that can share a cluster with retcd.
macro_rules! for_each_go_version {
    ($($test:ident),* $(,)?) => {
        for_each_go_version!(v3_5 = "3.5": $($test),*);
        for_each_go_version!(v3_6 = "3.6": $($test),*);
        for_each_go_version!(v3_7 = "3.7": $($test),*);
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

mod bad_peers;
mod catching_up;
mod cluster;
mod faults;
mod linearizable;
mod links;
mod procedures;
mod swap;
mod traffic;
mod versions;
