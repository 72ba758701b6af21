//! Shows that retcd runs with the flags that real kubeadm generates, and that a real kube-apiserver works on
//! it.

use std::path::Path;

use retcd_interop::{ApiServer, Kubeadm, NODE_ADDRESS, Process};
use retcd_testkit::{Fixture, Member, Port, command, http_get, program, wait_until};
use serde_json::Value;

const COMPACTS_OFTEN: &str = "--etcd-compaction-interval=3s";

/// The static pod's command as generated, but for its addresses, which move to free loopback ports.
pub struct Pod {
    pub kubeadm: Kubeadm,
    flags: Vec<String>,
    client: Port,
    probes: Port,
    _others: [Port; 2],
}

impl Pod {
    pub fn generate(dir: &Path, version: &str) -> Pod {
        let kubeadm = Kubeadm::generate(dir, version);
        let [client, probes, advertised, peer] = [(); 4].map(|()| Port::reserve());
        let moves = [
            ("127.0.0.1", 2379, &client),
            ("127.0.0.1", 2381, &probes),
            (NODE_ADDRESS, 2379, &advertised),
            (NODE_ADDRESS, 2380, &peer),
        ];
        let moved = |flag: &str| {
            moves.iter().fold(flag.to_owned(), |flag, (host, port, to)| {
                flag.replace(&format!("{host}:{port}"), &to.address().to_string())
            })
        };
        let flags: Vec<_> = kubeadm.flags().map(moved).collect();
        assert!(flags.len() >= 19 && flags.iter().all(|flag| !flag.contains(NODE_ADDRESS)), "{flags:?}");
        Pod { kubeadm, flags, client, probes, _others: [advertised, peer] }
    }

    fn run(&self, dir: &Path) -> Process {
        self.run_by(&mut command(&program("retcd")), dir)
    }

    /// Returns once each of the manifest's probes passes.
    pub fn run_by(&self, etcd: &mut std::process::Command, dir: &Path) -> Process {
        let process = Process::spawn(etcd.args(&self.flags), &dir.join("retcd.log"));
        let paths = self.kubeadm.manifest.lines().filter_map(|line| line.strip_prefix("        path: "));
        let paths = Vec::from_iter(paths);
        assert_eq!(paths.len(), 3);
        for path in paths {
            wait_until(path, || {
                http_get(self.probes.address(), path).ok().filter(|(status, _)| *status == 200)
            });
        }
        process
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.client.address())
    }
}

#[test]
fn kubeadms_flags_for_etcd_3_5_run_as_generated() {
    let dir = tempfile::tempdir().unwrap();
    let pod = Pod::generate(dir.path(), "v1.33.4");
    assert!(pod.flags.contains(&"--experimental-initial-corrupt-check=true".to_owned()));
    let _retcd = pod.run(dir.path());
    assert_eq!(pod.kubeadm.etcdctl(&pod.url(), "put k v"), "OK\n");
}

#[test]
fn an_apiserver_creates_pages_watches_compacts_and_outlives_a_kill() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let pod = Pod::generate(dir, "v1.34.3");
    assert!(pod.flags.contains(&"--feature-gates=InitialCorruptCheck=true".to_owned()));
    let retcd = pod.run(dir);
    let api = ApiServer::start(dir, &pod.kubeadm, &pod.url(), &[COMPACTS_OFTEN]);
    api.run("create namespace shop");
    let watch =
        Process::spawn(&mut api.kubectl("get configmaps -n shop --watch -o name"), &dir.join("watch.log"));
    let items = (0..25)
        .map(|n| format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: map-{n}, namespace: shop}}\n"));
    std::fs::write(dir.join("maps.yaml"), items.collect::<Vec<_>>().join("---\n")).unwrap();
    api.run(&format!("create --validate=false -f {}", dir.join("maps.yaml").display()));

    let page: Value =
        serde_json::from_str(&api.run("get --raw /api/v1/namespaces/shop/configmaps?limit=10")).unwrap();
    assert_eq!(
        (page["items"].as_array().unwrap().len(), &page["metadata"]["remainingItemCount"]),
        (10, &15.into())
    );
    assert_eq!(api.run("get configmaps -n shop --chunk-size=4 -o name").lines().count(), 25);

    drop(retcd);
    let _retcd = pod.run(dir);
    wait_until("it writes again", || {
        api.kubectl("create configmap late -n shop").output().unwrap().status.success().then_some(())
    });
    wait_until("the watch has seen all", || (watch.log().lines().count() == 26).then_some(()));
    api.wait_ready();

    let old = format!(
        "get --raw /api/v1/namespaces/shop/configmaps?resourceVersionMatch=Exact&resourceVersion={}",
        page["metadata"]["resourceVersion"].as_str().unwrap()
    );
    let is_expired =
        |output: std::process::Output| String::from_utf8_lossy(&output.stderr).contains("too old");
    wait_until("the apiserver has compacted", || {
        is_expired(api.kubectl(&old).output().unwrap()).then_some(())
    });
    let hashed: Value =
        serde_json::from_str(&pod.kubeadm.etcdctl(&pod.url(), "endpoint hashkv -w json")).unwrap();
    assert!(hashed[0]["HashKV"]["compact_revision"].as_i64().unwrap() > 25);
}

#[test]
fn an_apiserver_starts_on_a_data_dir_that_it_made_on_etcd() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let mut member = Member::on(fixture.data_dir());
    member.start(&program("retcd"), &[]);
    let api = ApiServer::start(
        member.scratch(),
        &Kubeadm::generate(member.scratch(), "v1.34.3"),
        &member.client_url(),
        &[COMPACTS_OFTEN],
    );
    let stored: Value = serde_json::from_str(&fixture.expected("range")).unwrap();
    // The base64 of "/registry/pods/shop/", as far as it does not depend on what follows.
    let pods = stored["kvs"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|kv| kv["key"].as_str().unwrap().starts_with("L3JlZ2lzdHJ5L3BvZHMvc2hvcC"));
    let expected = pods.count();
    let listed = api.run("get pods -n shop -o name");
    assert!(expected > 0 && listed.lines().count() == expected, "{listed}");
    api.run("create configmap new -n shop");
}
