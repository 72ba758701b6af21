//! What the machine, or the cgroup, allows.

use std::fs;
use std::path::Path;

use retcd_config::Config;
use rustix::process::{Resource, getrlimit};

/// The standard library heeds the CPU mask and the cgroup's quota.
pub fn threads(config: &Config) -> usize {
    match config.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        given => given as usize,
    }
}

pub fn open_files_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(i64::MAX as u64)
}

pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = system.totalram as u64 * u64::from(system.mem_unit);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory_bytes(&groups, "/sys/fs/cgroup".as_ref()).map_or(installed, |limit| limit.min(installed))
}

/// The lowest limit on the way up from this process's group. In a container only the top may be visible.
fn cgroup_memory_bytes(groups: &str, mount: &Path) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (tree, files) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"][..]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"][..])
            }
            _ => return None,
        };
        let levels = Path::new(group.trim_start_matches('/')).ancestors().map(|level| tree.join(level));
        let limits =
            levels.flat_map(|level| files.iter().map(move |file| fs::read_to_string(level.join(file))));
        limits.flatten().filter_map(|text| text.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit_of).min()
}

#[test]
fn the_lowest_limit_above_the_process_counts() {
    let mount = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("pods/etcd/memory.max", "max\n"),
        ("pods/memory.max", "3000\n"),
        ("other/memory.max", "10\n"),
        ("memory/memory.limit_in_bytes", "2000\n"),
    ] {
        let path = mount.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let limit = |groups| cgroup_memory_bytes(groups, mount.path());
    assert_eq!(limit("0::/pods/etcd\n"), Some(3000));
    assert_eq!(limit("5:cpu:/other\n4:memory:/docker/unseen\n"), Some(2000));
    assert_eq!((limit("0::/\n"), limit("")), (None, None));
}
