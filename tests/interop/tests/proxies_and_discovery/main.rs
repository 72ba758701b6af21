//! Tests the services that run in front of a cluster: discovery, the TCP gateway and the gRPC proxy.

mod certificates;
mod discovery;
mod grpc_headers;
mod proxy;

use std::net::TcpStream;
use std::process::Command;

use retcd_interop::Process;
use retcd_testkit::{Member, Port, command, program, wait_until};
use tempfile::TempDir;

/// A subcommand of `retcd` that listens on a port.
struct Front {
    port: Port,
    process: Option<Process>,
    command: Command,
    dir: TempDir,
}

impl Front {
    /// In `line`, ADDRESS stands for where it is to listen.
    fn start(line: &str) -> Front {
        Front::start_with(line, &[])
    }

    fn start_with(line: &str, variables: &[(&str, &str)]) -> Front {
        let port = Port::reserve();
        let dir = TempDir::new().unwrap();
        let mut command = command(&program("retcd"));
        let line = line.replace("ADDRESS", &port.address().to_string());
        command.args(line.split_whitespace()).envs(variables.iter().copied()).current_dir(&dir);
        let mut front = Front { port, process: None, command, dir };
        front.restart();
        front
    }

    fn restart(&mut self) {
        self.process = None;
        let process = self.process.insert(Process::spawn(&mut self.command, &self.dir.path().join("log")));
        wait_until("it listens", || {
            assert!(process.is_running());
            TcpStream::connect(self.port.address()).ok()
        });
    }

    /// The status and the body.
    fn ask(&self, target: &str, form: &str) -> (u16, String) {
        let connection = Box::new(retcd_testkit::http::connect(self.port.address()).unwrap());
        let host = format!("Host: {}", self.port.address());
        let response = retcd_testkit::http::send(connection, target, &[&host], form).unwrap();
        (response.status, response.text())
    }
}

fn endpoints(members: &[Member]) -> String {
    Vec::from_iter(members.iter().map(Member::client_url)).join(",")
}
