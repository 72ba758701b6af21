//! Starting the servers of a run, on empty data dirs or on a copy of a prepared one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Error};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use retcd_testkit::{Member, Profile, program_in};
use tempfile::TempDir;

use crate::client::Load;
use crate::process::{self, Cores};
use crate::workloads::{Everything, Gets, Puts};
use crate::{keys, null};

const START_PATIENCE: Duration = Duration::from_secs(900);
/// The one setting that is not the default: ten million keys exceed the usual 2 GiB.
pub const QUOTA_FLAG: &str = "--quota-backend-bytes=8589934592";

#[derive(Clone, Copy, PartialEq)]
pub struct Setup {
    /// The members share the server's core, and the connections are spread over them.
    pub members: usize,
    /// The data to start on. Only a single member can have any.
    pub stock: Option<Stock>,
    pub has_both_cores: bool,
    /// For retcd, in place of its default. etcd has no such setting.
    pub memory_budget_bytes: Option<u64>,
}

/// What a prepared data dir holds: each key once, and then more puts to some of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stock {
    pub keys: u64,
    pub rewrites: u64,
}

/// Where servers run, and the data dirs that have been prepared so far.
pub struct Site {
    pub cores: Cores,
    shrink: u64,
    dir: TempDir,
    prepared: BTreeMap<Stock, TempDir>,
}

pub struct Servers {
    pub program: PathBuf,
    pub members: Vec<Member>,
    pub addresses: Vec<SocketAddr>,
    /// The data that the servers started on, scaled down by `--shrink`.
    pub stock: Stock,
    /// The time until the servers were healthy and, if they have data, had answered a linearizable read.
    pub start_time: Duration,
    dir: TempDir,
}

impl Stock {
    pub fn revision_before_rewrites(self) -> i64 {
        keys::EMPTY_REVISION + self.keys as i64
    }

    pub fn revision(self) -> i64 {
        self.revision_before_rewrites() + self.rewrites as i64
    }
}

impl Site {
    pub fn new(dir: &Path, shrink: u64) -> io::Result<Site> {
        Ok(Site { cores: Cores::choose()?, shrink, dir: TempDir::new_in(dir)?, prepared: BTreeMap::new() })
    }

    /// A count of keys or watchers, at the scale that was asked for.
    pub fn scaled(&self, count: u64) -> u64 {
        count.div_ceil(self.shrink)
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn scratch(&self) -> io::Result<TempDir> {
        TempDir::new_in(&self.dir)
    }

    /// Starts the servers, and leaves the calling thread pinned to the load's core.
    pub fn start(&mut self, program: &Path, setup: Setup) -> io::Result<Servers> {
        let Stock { keys, rewrites } = setup.stock.unwrap_or(Stock { keys: 0, rewrites: 0 });
        let stock = Stock { keys: self.scaled(keys), rewrites: self.scaled(rewrites) };
        let dir = self.scratch()?;
        let mut members = match setup.members {
            1 => vec![Member::on(dir.path().join("data"))],
            size => Member::cluster(size),
        };
        if stock.keys > 0 {
            copy_durably(&self.prepare(stock)?, members[0].data_dir())?;
        }
        let both = self.cores.both();
        process::pin(if setup.has_both_cores { &both } else { &both[..1] })?;
        let start = Instant::now();
        for member in &mut members {
            let own_dir = if setup.members == 1 { "data" } else { member.name() };
            let data_dir = format!("--data-dir={}", dir.path().join(own_dir).display());
            member.set_variable(null::URL_VARIABLE, &member.client_url());
            if let Some(bytes) = setup.memory_budget_bytes {
                member.set_variable("RETCD_MEMORY_BUDGET_BYTES", &bytes.to_string());
            }
            member.spawn(program, &[&data_dir, QUOTA_FLAG]);
        }
        process::pin(&[self.cores.load])?;
        for member in &mut members {
            wait_until_healthy(member)?;
        }
        let addresses: Vec<_> = members.iter().map(Member::client_address).collect();
        if stock.keys > 0 {
            Load::connect(&addresses, 1, Gets { keys: stock.keys, serializable: false })?.run_calls(1, 1)?;
        }
        Ok(Servers { program: program.into(), members, addresses, stock, start_time: start.elapsed(), dir })
    }

    /// Returns a data dir that holds `stock`, and makes it on first use. retcd writes it, as that is quicker,
    /// and both servers start from the same bytes.
    fn prepare(&mut self, stock: Stock) -> io::Result<PathBuf> {
        if !self.prepared.contains_key(&stock) {
            let dir = self.scratch()?;
            let mut member = Member::on(dir.path());
            process::pin(&self.cores.both())?;
            member.start(&program_in(Profile::Release, "retcd"), &[QUOTA_FLAG]);
            let mut load = Load::connect(&[member.client_address()], 10, Puts::of(stock.keys))?;
            load.run_calls(100, stock.keys)?;
            load.run_calls(100, stock.rewrites)?;
            drop(load);
            member.stop();
            self.prepared.insert(stock, dir);
        }
        Ok(self.prepared[&stock].path().to_owned())
    }
}

impl Servers {
    pub fn pids(&self) -> Vec<u32> {
        self.members.iter().map(Member::pid).collect()
    }

    /// The db of a member of a cluster, which runs on another dir than [`Member::data_dir`].
    pub fn db_of(&self, member: &Member) -> PathBuf {
        self.dir.path().join(member.name()).join("member/snap/db")
    }

    /// Stops a single member, and fails unless `program` serves all of the stock from its dir.
    pub fn hand_over_to(mut self, program: &Path) -> io::Result<()> {
        let member = &mut self.members[0];
        member.stop();
        member.spawn(program, &[QUOTA_FLAG]);
        wait_until_healthy(member)?;
        Load::connect(&self.addresses, 1, Everything { keys: self.stock.keys })?.run_calls(1, 1)
    }
}

/// Unlike a test's wait, it looks often enough to time a start, and outlasts etcd's on ten million keys.
fn wait_until_healthy(member: &mut Member) -> io::Result<()> {
    let start = Instant::now();
    while !member.is_healthy() {
        if member.exits_within(Duration::ZERO) || start.elapsed() > START_PATIENCE {
            return Err(Error::other(format!("the server did not start:\n{}", member.log())));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Copies a file or a dir and syncs the copy, so that the run does not pay for writing it back.
pub fn copy_durably(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        fs::create_dir(to)?;
        fs::set_permissions(to, from.metadata()?.permissions())?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_durably(&from.join(&name), &to.join(name))?;
        }
    } else {
        fs::copy(from, to)?;
    }
    File::open(to)?.sync_all()
}
