//! Pins processes to cores, and reads their CPU time and memory from `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Error};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub struct Cores {
    pub server: usize,
    pub load: usize,
}

impl Cores {
    /// Picks the first two cores that this process may use, so `taskset` can choose them.
    pub fn choose() -> io::Result<Cores> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (server, load) =
            cores.next().zip(cores.next()).ok_or(Error::other("the benchmark needs two cores"))?;
        Ok(Cores { server, load })
    }

    pub fn both(self) -> [usize; 2] {
        [self.server, self.load]
    }
}

/// Confines the calling thread, and the threads and processes that it starts from now on.
pub fn pin(cores: &[usize]) -> io::Result<()> {
    let mut only = CpuSet::new();
    for &core in cores {
        only.set(core);
    }
    Ok(sched_setaffinity(None, &only)?)
}

/// User and system time so far, over all threads and the children that have ended.
pub fn cpu_time(pid: u32) -> io::Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let times = after_name.split_whitespace().skip(11).take(4).map(str::parse::<u64>);
    let ticks = times.sum::<Result<u64, _>>().map_err(Error::other)?;
    Ok(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

/// The CPU time of the live threads of these processes, added up by thread name.
pub fn cpu_time_by_thread(pids: &[u32]) -> io::Result<BTreeMap<String, Duration>> {
    let mut times = BTreeMap::new();
    for pid in pids {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread = thread?.path();
            let [Ok(name), Ok(stat)] =
                ["comm", "schedstat"].map(|file| fs::read_to_string(thread.join(file)))
            else {
                continue;
            };
            *times.entry(name.trim().to_owned()).or_default() += Duration::from_nanos(first_number(&stat)?);
        }
    }
    Ok(times)
}

/// Anonymous resident memory: all but the program and the mapped db, which the kernel can drop.
pub fn heap_bytes(pid: u32) -> io::Result<f64> {
    memory_bytes(pid, "RssAnon:")
}

pub fn resident_bytes(pid: u32) -> io::Result<f64> {
    memory_bytes(pid, "VmRSS:")
}

pub fn peak_resident_bytes(pid: u32) -> io::Result<f64> {
    memory_bytes(pid, "VmHWM:")
}

fn memory_bytes(pid: u32, field: &str) -> io::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    Ok(first_number(status.split(field).nth(1).unwrap_or_default())? as f64 * 1024.0)
}

fn first_number(text: &str) -> io::Result<u64> {
    text.split_whitespace().next().unwrap_or_default().parse().map_err(Error::other)
}
