//! Has real kubeadm generate the certificates and the flags that it would give etcd.

use std::path::{Path, PathBuf};

use retcd_testkit::{command, peer};

use crate::output_of;

/// kubeadm refuses a loopback address. This one is reserved for examples, and is only ever text here.
pub const NODE_ADDRESS: &str = "192.0.2.1";

/// The certificates and the static pod that real kubeadm writes for etcd.
pub struct Kubeadm {
    pub manifest: String,
    pki: PathBuf,
}

impl Kubeadm {
    /// Everything goes below `dir`, the pod's data dir too.
    pub fn generate(dir: &Path, kubernetes_version: &str) -> Kubeadm {
        let config = dir.join("kubeadm.yaml");
        let root = dir.display();
        let text = format!(
            "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
             localAPIEndpoint: {{advertiseAddress: {NODE_ADDRESS}}}\n\
             nodeRegistration: {{name: node, criSocket: 'unix:///none'}}\n---\n\
             apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n\
             kubernetesVersion: {kubernetes_version}\ncertificatesDir: {root}/pki\n\
             etcd: {{local: {{dataDir: {root}/data}}}}\n"
        );
        std::fs::write(&config, text).unwrap();
        let phase = |words: &[&str]| {
            let mut kubeadm = command(&peer("kubernetes", "kubeadm"));
            kubeadm.args(["init", "phase"]).args(words).arg("--config").arg(&config);
            output_of(kubeadm.env("KUBEADM_INIT_DRYRUN_DIR", dir.join("manifests")))
        };
        for certificate in ["etcd-ca", "etcd-server", "etcd-peer", "apiserver-etcd-client", "sa"] {
            phase(&["certs", certificate]);
        }
        Kubeadm { manifest: phase(&["etcd", "local", "--dry-run"]), pki: dir.join("pki") }
    }

    pub fn flags(&self) -> impl Iterator<Item = &str> {
        self.manifest
            .lines()
            .filter_map(|line| line.trim().strip_prefix("- "))
            .filter(|item| item.starts_with("--"))
    }

    pub fn file(&self, name: &str) -> String {
        self.pki.join(name).display().to_string()
    }

    /// Real etcdctl, with the apiserver's certificate.
    pub fn etcdctl(&self, url: &str, line: &str) -> String {
        let [cacert, cert, key] = ["etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"]
            .map(|name| self.file(name));
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        output_of(
            etcdctl
                .args(["--endpoints", url, "--cacert", &cacert, "--cert", &cert, "--key", &key])
                .args(line.split(' ')),
        )
    }
}
