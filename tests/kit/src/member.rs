//! Runs etcd or retcd as a child process on ports and a data dir of its own, and stops, kills or pauses it.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::http::{self, Connection, Response};
use crate::{Port, http_get, wait_until};

const LOG_LINES_SHOWN: usize = 60;

type Dial = dyn Fn(SocketAddr) -> io::Result<Connection> + Send + Sync;

/// A name, a data dir and two ports, on which one server process at a time can run: etcd or retcd.
///
/// Dropping it kills the process, and prints the end of the log if the test is failing.
///
/// ```no_run
/// use retcd_testkit::{Member, peer, program};
///
/// let mut member = Member::new();
/// member.start(&peer("3.5", "etcd"), &["--snapshot-count=100"]);
/// member.kill();
/// member.start(&program("retcd"), &[]);
/// member.stop();
/// ```
pub struct Member {
    name: String,
    data_dir: PathBuf,
    initial_cluster: String,
    client: Port,
    peer: Port,
    https: Option<Https>,
    added_flags: Vec<String>,
    variables: Vec<(String, String)>,
    process: Option<Child>,
    /// The log file of each process that has been started so far.
    logs: Vec<PathBuf>,
    scratch: TempDir,
}

struct Https {
    dial: Box<Dial>,
    /// A port without TLS, for the health check.
    metrics: Port,
}

impl Default for Member {
    fn default() -> Member {
        Member::new()
    }
}

impl Member {
    /// Makes the only member of a new cluster. Its data dir does not exist yet.
    pub fn new() -> Member {
        Member::named("default", TempDir::new().unwrap())
    }

    /// Like [`Member::new`], on a data dir that the caller owns.
    pub fn on(data_dir: impl Into<PathBuf>) -> Member {
        let mut member = Member::new();
        member.data_dir = data_dir.into();
        member
    }

    /// Makes the initial members of one cluster. None is ready until a majority runs, so
    /// [`spawn`](Self::spawn) them all before waiting for any.
    pub fn cluster(size: usize) -> Vec<Member> {
        let founder = |n| Member::named(&format!("m{n}"), TempDir::new().unwrap());
        let mut members: Vec<_> = (0..size).map(founder).collect();
        let all = members.iter().map(|member| &*member.initial_cluster).collect::<Vec<_>>().join(",");
        for member in members.iter_mut() {
            member.initial_cluster.clone_from(&all);
        }
        members
    }

    fn named(name: &str, scratch: TempDir) -> Member {
        let client = Port::reserve();
        let peer = Port::reserve();
        Member {
            name: name.into(),
            data_dir: scratch.path().join("data"),
            initial_cluster: format!("{name}={}", peer.url()),
            client,
            peer,
            https: None,
            added_flags: Vec::new(),
            variables: Vec::new(),
            process: None,
            logs: Vec::new(),
            scratch,
        }
    }

    /// Changes its own URLs and those in its initial cluster to `https`. Tests usually call this through the
    /// module `tls`.
    pub fn use_https(&mut self, dial: impl Fn(SocketAddr) -> io::Result<Connection> + Send + Sync + 'static) {
        self.https = Some(Https { dial: Box::new(dial), metrics: Port::reserve() });
        self.initial_cluster = self.initial_cluster.replace("http://", "https://");
    }

    /// Adds flags to every later start.
    pub fn add_flags(&mut self, flags: &[&str]) {
        self.added_flags.extend(flags.iter().map(|flag| flag.to_string()));
    }

    /// Sets an environment variable for every later start.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub fn db(&self) -> PathBuf {
        self.data_dir.join("member/snap/db")
    }

    /// A folder for the test's other files, and the process's working directory.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn client_address(&self) -> SocketAddr {
        self.client.address()
    }

    pub fn client_url(&self) -> String {
        self.url(&self.client)
    }

    pub fn peer_address(&self) -> SocketAddr {
        self.peer.address()
    }

    pub fn peer_url(&self) -> String {
        self.url(&self.peer)
    }

    /// Connects to the client port, over TLS if the member uses it.
    #[track_caller]
    pub fn connect(&self) -> Connection {
        match &self.https {
            Some(https) => (https.dial)(self.client.address()).unwrap(),
            None => Box::new(http::connect(self.client.address()).unwrap()),
        }
    }

    /// Sends one HTTP request to the client port, as [`http::send`] does.
    #[track_caller]
    pub fn send(&self, target: &str, headers: &[&str], body: &str) -> Response {
        http::send(self.connect(), target, headers, body).unwrap()
    }

    /// The flags that say who and where this member is.
    pub fn flags(&self) -> Vec<String> {
        let usual = [
            format!("--name={}", self.name),
            format!("--data-dir={}", self.data_dir.display()),
            format!("--listen-client-urls={}", self.client_url()),
            format!("--advertise-client-urls={}", self.client_url()),
            format!("--listen-peer-urls={}", self.peer_url()),
            format!("--initial-advertise-peer-urls={}", self.peer_url()),
            format!("--initial-cluster={}", self.initial_cluster),
        ];
        let metrics =
            self.https.as_ref().map(|https| format!("--listen-metrics-urls={}", https.metrics.url()));
        usual.into_iter().chain(metrics).chain(self.added_flags.iter().cloned()).collect()
    }

    /// Runs `program`, and returns once it is healthy. `flags` follow [`Member::flags`], and so override them.
    #[track_caller]
    pub fn start(&mut self, program: &Path, flags: &[&str]) {
        self.spawn(program, flags);
        self.wait_ready();
    }

    /// Like [`Member::start`], but returns at once.
    pub fn spawn(&mut self, program: &Path, flags: &[&str]) {
        assert!(self.process.is_none(), "{} is already running", self.name);
        let file_name = program.file_name().unwrap_or_default().display();
        let path = self.scratch().join(format!("{}-{file_name}.log", self.logs.len()));
        let log = File::create(&path).unwrap();
        self.logs.push(path);
        let mut command = crate::command(program);
        command.args(self.flags()).args(flags).envs(self.variables.clone()).current_dir(self.scratch());
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        self.process = Some(process.unwrap_or_else(|cause| panic!("{}: {cause}", program.display())));
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_until("the server is healthy", || {
            let exit = self.process().try_wait().unwrap();
            assert!(exit.is_none(), "the server ended before it was ready: {exit:?}");
            self.is_healthy().then_some(())
        });
    }

    pub fn is_healthy(&self) -> bool {
        matches!(http_get(self.plain_http_address(), "/health"), Ok((200, _)))
    }

    /// The value of one series, such as `name{label="a"}`. It is `None` if the member does not answer, or has
    /// no such series.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let (_, text) = http_get(self.plain_http_address(), "/metrics").ok()?;
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    #[track_caller]
    pub fn wait_for_metric(&self, series: &str, value: f64) {
        wait_until(&format!("{} has {series} {value}", self.name), || {
            (self.metric(series) == Some(value)).then_some(())
        });
    }

    /// Waits until the running process has logged `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log says {text:?}"), || self.log().contains(text).then_some(()));
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        let status = wait_until("the server ends", || self.process().try_wait().unwrap());
        self.process = None;
        status
    }

    /// Ends the process with SIGTERM.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_exit()
    }

    /// Ends the process with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) -> ExitStatus {
        self.signal(Signal::KILL);
        self.wait_exit()
    }

    pub fn exits_within(&mut self, patience: Duration) -> bool {
        let start = Instant::now();
        while self.process().try_wait().unwrap().is_none() {
            if start.elapsed() > patience {
                return false;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        true
    }

    pub fn pause(&mut self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&mut self) {
        self.signal(Signal::CONT);
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("a running server").id()
    }

    /// All that the latest process has printed.
    pub fn log(&self) -> String {
        self.logs.last().map_or_else(String::new, |path| read_log(path))
    }

    /// Where health and metrics are served without TLS.
    fn plain_http_address(&self) -> SocketAddr {
        self.https.as_ref().map_or(&self.client, |https| &https.metrics).address()
    }

    fn url(&self, port: &Port) -> String {
        format!("{}://{}", if self.https.is_some() { "https" } else { "http" }, port.address())
    }

    fn process(&mut self) -> &mut Child {
        self.process.as_mut().expect("a running server")
    }

    #[track_caller]
    fn signal(&mut self, signal: Signal) {
        let exit = self.process().try_wait().unwrap();
        assert!(exit.is_none(), "the server had already ended: {exit:?}");
        kill_process(Pid::from_child(self.process()), signal).unwrap();
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
        if !std::thread::panicking() {
            return;
        }
        for path in &self.logs {
            let log = read_log(path);
            eprintln!("---- {}: {} ----", self.name, path.file_name().unwrap_or_default().display());
            let earlier = log.lines().count().saturating_sub(LOG_LINES_SHOWN);
            for line in log.lines().skip(earlier) {
                eprintln!("{line}");
            }
        }
    }
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
