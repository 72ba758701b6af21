//! Finds how many cores, open files and bytes of memory the machine, or the process's cgroup, allows.

use std::fs;
use std::path::Path;

use retcd_config::MemberConfig;
use rustix::process::{Resource, getrlimit};

/// The number of worker threads: `--threads`, or else the number of usable cores. The standard library takes
/// the CPU mask and the cgroup's quota into account.
pub fn threads(config: &MemberConfig) -> usize {
    match config.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        given => given as usize,
    }
}

pub fn open_files_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(i64::MAX as u64)
}

/// The installed memory, or the cgroup's limit if that is lower.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = system.totalram as u64 * u64::from(system.mem_unit);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_memory_bytes(&groups, "/sys/fs/cgroup".as_ref()).map_or(installed, |limit| limit.min(installed))
}

/// The lowest memory limit of this process's cgroups. `groups` is the text of `/proc/self/cgroup`.
fn cgroup_memory_bytes(groups: &str, mount: &Path) -> Option<u64> {
    groups.lines().filter_map(|line| group_memory_bytes(line, mount)).min()
}

/// The lowest limit of one group and its ancestors, for a line of the form `id:controllers:path`. Missing
/// files are skipped, since in a container only the top of the hierarchy may be visible.
fn group_memory_bytes(line: &str, mount: &Path) -> Option<u64> {
    let (_id, rest) = line.split_once(':')?;
    let (controllers, group) = rest.split_once(':')?;
    // cgroup v2 names no controllers, and v1 has a hierarchy for each.
    let (tree, files) = if controllers.is_empty() {
        (mount.to_owned(), &["memory.max", "memory.high"][..])
    } else if controllers.split(',').any(|name| name == "memory") {
        (mount.join("memory"), &["memory.limit_in_bytes"][..])
    } else {
        return None;
    };
    let mut limits: Vec<u64> = Vec::new();
    for level in Path::new(group.trim_start_matches('/')).ancestors() {
        for file in files {
            if let Ok(text) = fs::read_to_string(tree.join(level).join(file))
                && let Ok(limit) = text.trim().parse::<u64>()
            {
                limits.push(limit);
            }
        }
    }
    limits.into_iter().min()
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
