//! Runs a helper program, such as strace or kube-apiserver, for as long as a test needs it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

const LOG_LINES_SHOWN: usize = 40;

/// A program other than a member. Dropping it kills it, and shows the end of its log if the test is failing.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Process {
        let file = File::create(log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Process {
            child: child.unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}")),
            log: log.to_owned(),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("---- {} ----", self.log.display());
            for line in log.lines().skip(log.lines().count().saturating_sub(LOG_LINES_SHOWN)) {
                eprintln!("{line}");
            }
        }
    }
}
