//! Load from programs that are not ours. They cost far more than the server does, so what counts in
//! these rows is the server's CPU time.

use std::io::{self, Error};
use std::process::Command;
use std::time::Instant;

use retcd_interop::{ApiServer, Kubeadm, output_of};
use retcd_testkit::project_root;
use tempfile::TempDir;

use crate::report::Sample;
use crate::trial::Trial;

const PODS: u64 = 2000;

struct Kubernetes {
    api: ApiServer,
    dir: TempDir,
    pods: u64,
}

impl Trial<'_> {
    /// `call` is `put` or `get`.
    pub fn go_client(&self, call: &str) -> io::Result<Vec<Sample>> {
        let module = project_root().join("tests/interop/go");
        let program = self.site.path().join("load");
        if !program.exists() {
            output_of(
                Command::new("go").current_dir(module).args(["build", "-o"]).arg(&program).arg("./load"),
            );
        }
        let url = self.servers.members[0].client_url();
        let rate = self.rate(|time| {
            let calls = output_of(Command::new(&program).args([&url, call, &format!("{time:?}")]));
            Ok((calls.trim().parse().map_err(Error::other)?, Vec::new()))
        })?;
        Ok(vec![Sample::Rate(rate)])
    }

    pub fn create_pods(&self) -> io::Result<Vec<Sample>> {
        let mut kubernetes = Kubernetes::start(self)?;
        let rate = self.rate(|time| {
            let count = self.site.scaled(if time < self.time { PODS / 10 } else { PODS });
            kubernetes.create_pods(count)?;
            Ok((count, Vec::new()))
        })?;
        Ok(vec![Sample::Rate(rate)])
    }

    pub fn list_pods(&self) -> io::Result<Vec<Sample>> {
        let mut kubernetes = Kubernetes::start(self)?;
        kubernetes.create_pods(self.site.scaled(PODS))?;
        let rate = self.rate(|time| {
            let start = Instant::now();
            let mut lists = 0;
            while start.elapsed() < time {
                let listed = kubernetes.api.run("get pods -n load --no-headers").lines().count() as u64;
                if listed != kubernetes.pods {
                    return Err(Error::other(format!("{listed} of {} pods are listed", kubernetes.pods)));
                }
                lists += 1;
            }
            Ok((lists, Vec::new()))
        })?;
        Ok(vec![Sample::Rate(rate)])
    }
}

impl Kubernetes {
    fn start(trial: &Trial) -> io::Result<Kubernetes> {
        let dir = trial.site.scratch()?;
        let url = trial.servers.members[0].client_url();
        // With its watch cache on, the apiserver would serve lists without asking the store.
        let api = ApiServer::start(
            dir.path(),
            &Kubeadm::generate(dir.path(), "v1.34.3"),
            &url,
            &["--watch-cache=false"],
        );
        api.run("create namespace load");
        api.run("create serviceaccount default -n load");
        Ok(Kubernetes { api, dir, pods: 0 })
    }

    fn create_pods(&mut self, count: u64) -> io::Result<()> {
        let pod = |number| {
            format!(
                "apiVersion: v1\nkind: Pod\nmetadata: {{name: pod-{number}, namespace: load}}\n\
                 spec: {{containers: [{{name: main, image: pause}}]}}\n---\n"
            )
        };
        let file = self.dir.path().join("pods.yaml");
        std::fs::write(&file, (self.pods..self.pods + count).map(pod).collect::<String>())?;
        self.api.run(&format!("create --validate=false -f {}", file.display()));
        self.pods += count;
        Ok(())
    }
}
