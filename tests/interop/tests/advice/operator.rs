//! Helpers that act as an operator: they run the commands that the tools print. Others stage the faults that
//! the scenarios start from.

use std::cell::RefCell;
use std::fs;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType};
use retcd_interop::Client;
use retcd_testkit::{Member, command, program, wait_until};

use retcd_interop::cluster::{Cluster, RETCD, put, server};

pub const QUOTA_FLAG: &str = "--quota-backend-bytes=3000000";
pub const HIGHER_QUOTA_FLAG: &str = "--quota-backend-bytes=6000000";

thread_local! {
    /// The remedies that this test has seen printed, has carried out, and has seen to work.
    pub static CURED: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Makes a test of each scenario, which fails unless it has cured with each remedy that is listed for it.
/// The `match` does not compile while a variant of the enum `$remedies` has no scenario.
macro_rules! scenarios {
    ($remedies:ident; $($scenario:ident: $($remedy:ident),+;)*) => {
        const _: fn($remedies) = |remedy| match remedy {
            $($($remedies::$remedy)|+ => {})*
        };

        mod cures {
            $(#[test]
            fn $scenario() {
                super::$scenario();
                let cured = crate::operator::CURED.take();
                $(assert!(cured.iter().any(|remedy| remedy == stringify!($remedy)), "{} is untried", stringify!($remedy));)+
            })*
        }
    };
}

/// What a command line did.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    /// Standard output and standard error.
    pub said: String,
}

/// Runs a shell command in the member's scratch folder, with that member as retcdctl's endpoint.
pub fn shell(member: &Member, line: &str) -> Ran {
    let programs = ["retcd", "retcdctl", "retcdutl"].map(program);
    let path = format!("{}:/usr/bin:/bin", programs[0].parent().unwrap().display());
    let mut shell = command("/bin/sh".as_ref());
    shell.env("PATH", path).current_dir(member.scratch());
    if !line.contains("--endpoints") {
        shell.env("ETCDCTL_ENDPOINTS", member.client_url());
    }
    Ran::of(shell.args(["-c", line]))
}

impl Ran {
    pub fn of(command: &mut std::process::Command) -> Ran {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { code: output.status.code().unwrap(), said: format!("{out}{err}"), out }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, code, "{}", self.said);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Ran {
        assert!(self.said.contains(text), "no {text:?} in:\n{}", self.said);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}", self.said))
    }
}

/// The text of a remedy.
pub struct Printed(pub String);

impl Printed {
    /// The command in it that begins like this, with the operator's values for the words in capitals.
    #[track_caller]
    pub fn command(&self, beginning: &str, values: &[(&str, &str)]) -> String {
        let found = self.0.split('`').find(|part| part.starts_with(beginning));
        let found = found.unwrap_or_else(|| panic!("no command {beginning:?} in: {}", self.0));
        let mut words = Vec::from_iter(found.split(' '));
        for (name, value) in values {
            for word in &mut words {
                if *word == *name {
                    *word = value;
                }
            }
        }
        words.join(" ")
    }

    /// Runs that command beside a member. It must succeed.
    #[track_caller]
    pub fn run(&self, member: &Member, beginning: &str) -> Ran {
        let dir = member.data_dir().to_str().unwrap();
        let url = member.peer_url();
        let values = [
            ("DATA-DIR", dir),
            ("NEW", "new"),
            ("FILE", "backup.db"),
            ("NAME", member.name()),
            ("URL", &url),
        ];
        shell(member, &self.command(beginning, &values)).exits(0)
    }

    /// Runs a command that writes a new dir, and then the commands that it prints to swap that in.
    #[track_caller]
    pub fn rewrite(&self, member: &Member, beginning: &str) {
        let ran = self.run(member, beginning).says("To swap it in:");
        let commands = ran.said.split_once("To swap it in:\n").unwrap().1;
        let commands = Vec::from_iter(commands.lines().take_while(|line| line.starts_with("  ")));
        assert!(!commands.is_empty(), "{}", ran.said);
        for line in commands {
            shell(member, line).exits(0);
        }
        fs::remove_dir(member.scratch().join("new")).unwrap();
    }

    /// Removes member `n` through the first, and adds it again.
    #[track_caller]
    pub fn replace(&self, cluster: &mut Cluster, n: usize) {
        change_members(&cluster[0], &self.command("retcdctl member remove", &[]));
        cluster[n].wait_exit();
        self.add_afresh(cluster, n);
    }

    /// Moves the files of the stopped member `n` aside, adds it through the first, and starts it.
    #[track_caller]
    pub fn add_afresh(&self, cluster: &mut Cluster, n: usize) {
        move_aside(&cluster[n]);
        let values = [("NAME", cluster[n].name()), ("URL", &cluster[n].peer_url())];
        let added = change_members(&cluster[0], &self.command("retcdctl member add", &values));
        let variables = added.out.lines().filter_map(|line| line.strip_prefix("ETCD_")?.split_once('='));
        for (name, value) in variables {
            let flag = format!("--{}={}", name.to_lowercase().replace('_', "-"), value.trim_matches('"'));
            cluster[n].add_flags(&[&flag]);
        }
        start_despite_alarms(&mut cluster[n], RETCD, &[]);
    }
}

/// Repeats the command until it succeeds, because members refuse a change of membership until they have been
/// connected for some seconds.
#[track_caller]
pub fn change_members(through: &Member, line: &str) -> Ran {
    wait_until(line, || Some(shell(through, line)).filter(|ran| ran.code == 0))
}

/// Empties the member's data dir by moving its files to a new folder.
pub fn move_aside(member: &Member) {
    let aside = tempfile::tempdir_in(member.scratch()).unwrap().keep();
    fs::rename(member.data_dir().join("member"), aside).unwrap();
}

/// Starts the member and waits for its log instead of `/health`, which fails while an alarm is raised.
#[track_caller]
pub fn start_despite_alarms(member: &mut Member, version: &str, flags: &[&str]) {
    member.spawn(&server(version), flags);
    member.wait_for_log("ready to serve client requests");
}

#[track_caller]
pub fn preflight(member: &Member, flags: &[&str]) -> Ran {
    Ran::of(command(&program("retcd")).args(member.flags()).args(flags).arg("--preflight"))
}

/// Writes values of this size until the quota is reached.
pub fn fill(member: &Member, value_bytes: usize, key_of: impl Fn(usize) -> String) {
    let client = Client::of(member);
    let value = "v".repeat(value_bytes);
    for number in 0.. {
        if let Err(refusal) = client.wait(client.kv().put(put(&key_of(number), &value))) {
            assert!(refusal.message().contains("space exceeded"), "{refusal:?}");
            return;
        }
    }
}

/// Fills the db with keys under this prefix, until it has hardly a free page either.
pub fn fill_with_live_data(member: &Member, value_bytes: usize, prefix: &str) {
    for round in 0..20 {
        fill(member, value_bytes, |number| format!("{prefix}{round}/{number}"));
        let status = shell(member, "retcdctl defrag >&2 && retcdctl endpoint status -w json").exits(0).json();
        let in_use = status[0]["Status"]["dbSizeInUse"].as_f64().unwrap();
        let metrics = member.send("GET /metrics", &[], "").text();
        let quota =
            metrics.lines().find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes ")).unwrap();
        if in_use > 0.96 * quota.parse::<f64>().unwrap() {
            return;
        }
        shell(member, "retcdctl alarm disarm").exits(0);
    }
    panic!("the db keeps too many free pages");
}

/// A member that commits often, so that it does not overshoot its small quota, and never shrinks unasked.
pub fn with_small_quota(version: &str) -> Cluster {
    let mut cluster = Cluster::unstarted(1);
    cluster[0].add_flags(&[QUOTA_FLAG, "--backend-batch-limit=2"]);
    cluster[0].set_variable("RETCD_AUTO_DEFRAG", "false");
    cluster.start_all(&[version]);
    cluster
}

pub fn raise_corrupt_alarm(cluster: &Cluster, n: usize) {
    let action = AlarmAction::Activate.into();
    let alarm = AlarmType::Corrupt.into();
    let client = cluster.client(0);
    client.answer(client.maintenance().alarm(AlarmRequest { action, alarm, member_id: cluster.id(n) }));
}

pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

/// The offset of each occurrence of `text` in the first MiB of a file.
pub fn places_of(path: &Path, text: &str) -> Vec<u64> {
    let mut bytes = Vec::new();
    // The files of these tests are small, but a log is followed by its preallocated zeros.
    fs::File::open(path).unwrap().take(1 << 20).read_to_end(&mut bytes).unwrap();
    let windows = bytes.windows(text.len()).zip(0..);
    windows.filter(|(window, _)| *window == text.as_bytes()).map(|(_, at)| at).collect()
}

/// Writes the value `precious`, and then alters it in the db of member `n`, which is kept from healing. Its
/// checksums are deleted, so only a comparison of hashes, or with the log, can detect that.
pub fn spoil(cluster: &mut Cluster, n: usize) {
    cluster.ctl(n, "put k precious").unwrap();
    cluster[n].stop();
    cluster[n].alter_db("precious", "spoilt!!");
    cluster[n].delete_checksums();
    start_despite_alarms(&mut cluster[n], RETCD, &["--self-heal=false"]);
}

/// Sets or deletes one row in the db of a stopped member.
pub fn edit_db(db: &Path, bucket: &str, key: &[u8], value: Option<&[u8]>) {
    let db = retcd_bolt::Db::open(db, retcd_bolt::Options::default().store_freelist(false)).unwrap();
    let mut tx = db.write().unwrap();
    let mut bucket = tx.bucket(bucket.as_bytes()).unwrap().unwrap();
    match value {
        Some(value) => bucket.put(key, value).unwrap(),
        None => {
            bucket.delete(key).unwrap();
        }
    }
    tx.commit().unwrap();
}

pub fn first_segment(member: &Member) -> std::path::PathBuf {
    member.data_dir().join("member/wal/0000000000000000-0000000000000000.wal")
}

/// Restores `backup.db` of the member's scratch folder as its data dir.
#[track_caller]
pub fn restore(member: &Member, program: &str) -> Ran {
    let name = member.name();
    let url = member.peer_url();
    let dir = member.data_dir().display();
    let flags = format!("--name {name} --initial-cluster {name}={url} --initial-advertise-peer-urls {url}");
    shell(member, &format!("{program} snapshot restore backup.db --skip-hash-check --data-dir {dir} {flags}"))
        .exits(0)
}
