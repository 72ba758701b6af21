//! A real kube-apiserver, and kubectl as its administrator.

use std::path::Path;
use std::process::Command;

use retcd_testkit::{Port, command, peer, wait_until};

use crate::{Kubeadm, Process, output_of};

pub struct ApiServer {
    port: Port,
    _process: Process,
}

impl ApiServer {
    pub fn start(dir: &Path, kubeadm: &Kubeadm, etcd_url: &str, flags: &[&str]) -> ApiServer {
        let port = Port::reserve();
        let tokens = dir.join("tokens.csv");
        std::fs::write(&tokens, "secret,admin,admin,system:masters\n").unwrap();
        let mut apiserver = command(&peer("kubernetes", "kube-apiserver"));
        apiserver.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
        ]);
        apiserver
            .args(["--service-account-issuer=local", "--service-cluster-ip-range=10.0.0.0/24"])
            .args(flags);
        apiserver
            .arg(format!("--secure-port={}", port.address().port()))
            .arg(format!("--etcd-servers={etcd_url}"));
        apiserver.arg("--cert-dir").arg(dir.join("apiserver")).arg("--token-auth-file").arg(&tokens);
        apiserver.args([
            "--service-account-key-file",
            &kubeadm.file("sa.pub"),
            "--service-account-signing-key-file",
            &kubeadm.file("sa.key"),
        ]);
        if etcd_url.starts_with("https") {
            apiserver.args([
                "--etcd-cafile",
                &kubeadm.file("etcd/ca.crt"),
                "--etcd-certfile",
                &kubeadm.file("apiserver-etcd-client.crt"),
            ]);
            apiserver.args(["--etcd-keyfile", &kubeadm.file("apiserver-etcd-client.key")]);
        }
        let apiserver =
            ApiServer { port, _process: Process::spawn(&mut apiserver, &dir.join("apiserver.log")) };
        apiserver.wait_ready();
        apiserver
    }

    pub fn wait_ready(&self) {
        wait_until("the apiserver is ready", || {
            self.kubectl("get --raw /readyz").output().unwrap().status.success().then_some(())
        });
    }

    pub fn kubectl(&self, line: &str) -> Command {
        let mut kubectl = command(&peer("kubernetes", "kubectl"));
        kubectl.args([
            "--kubeconfig=/dev/null",
            "--cache-dir=",
            "--token=secret",
            "--insecure-skip-tls-verify",
        ]);
        kubectl.arg(format!("--server=https://{}", self.port.address())).args(line.split(' '));
        kubectl
    }

    pub fn run(&self, line: &str) -> String {
        output_of(&mut self.kubectl(line))
    }
}
