//! Shows that real Patroni elects a PostgreSQL primary and fails over on retcd, which it reaches through the
//! JSON gateway.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use retcd_interop::{Process, output_of};
use retcd_testkit::{Member, Port, http_get, program, wait_until};

/// One Patroni process, and the PostgreSQL server that it manages.
struct PatroniNode {
    dir: PathBuf,
    api: Port,
    postgres: Port,
    patroni: Option<Process>,
}

impl PatroniNode {
    fn start(root: &Path, name: &str, etcd: &Member) -> PatroniNode {
        let dir = root.join(name);
        let api = Port::reserve();
        let postgres = Port::reserve();
        let api_at = api.address();
        let postgres_at = postgres.address();
        let path = dir.display();
        let bin = postgres_programs();
        let config = format!(
            "scope: shop\nname: {name}\netcd3: {{host: '{}'}}\n\
             restapi: {{listen: '{api_at}', connect_address: '{api_at}'}}\n\
             bootstrap:\n  dcs: {{ttl: 6, loop_wait: 1, retry_timeout: 2}}\n  initdb: [no-sync, auth: trust]\n\
             postgresql:\n  listen: '{postgres_at}'\n  connect_address: '{postgres_at}'\n  data_dir: {path}/data\n  \
             bin_dir: {}\n  pgpass: {path}/pgpass\n  parameters: {{unix_socket_directories: {path}, fsync: 'off'}}\n  \
             authentication: {{superuser: {{username: postgres}}, replication: {{username: replicator}}}}\n\
             watchdog: {{mode: 'off'}}\n",
            etcd.client_address(),
            bin.display()
        );
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join("patroni.yaml"), config).unwrap();
        let mut patroni = Command::new("/usr/bin/patroni");
        // PostgreSQL refuses to run as root.
        if dir.metadata().unwrap().uid() == 0 {
            let [user, group] = ["-u", "-g"]
                .map(|which| output_of(Command::new("id").args([which, "postgres"])).trim().parse().unwrap());
            std::os::unix::fs::chown(&dir, Some(user), Some(group)).unwrap();
            patroni.uid(user).gid(group);
        }
        let patroni = Process::spawn(patroni.arg("patroni.yaml").current_dir(&dir), &dir.join("patroni.log"));
        PatroniNode { dir, api, postgres, patroni: Some(patroni) }
    }

    /// `role` is `/primary` or `/replica`.
    fn wait_to_be(&self, role: &str) {
        wait_until(role, || http_get(self.api.address(), role).ok().filter(|(status, _)| *status == 200));
    }

    fn sql(&self, statement: &str) -> String {
        let mut psql = Command::new(postgres_programs().join("psql"));
        psql.args([
            "-XAth",
            "127.0.0.1",
            "-U",
            "postgres",
            "-p",
            &self.postgres.address().port().to_string(),
            "-c",
            statement,
        ]);
        String::from_utf8(psql.output().unwrap().stdout).unwrap()
    }

    /// As if its machine had failed: Patroni gets no chance to give up its lease.
    fn crash(&mut self) {
        self.patroni = None;
        if let Ok(text) = std::fs::read_to_string(self.dir.join("data/postmaster.pid")) {
            _ = Command::new("kill").args(["-QUIT", text.lines().next().unwrap_or_default()]).status();
        }
    }
}

impl Drop for PatroniNode {
    fn drop(&mut self) {
        self.crash();
    }
}

fn postgres_programs() -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql")
        .expect("PostgreSQL is missing: run tests/peers/install --all");
    versions.map(|version| version.unwrap().path().join("bin")).max().unwrap()
}

#[test]
fn patroni_elects_a_leader_keeps_it_through_a_restart_and_fails_over() {
    let mut etcd = Member::new();
    let root = tempfile::tempdir().unwrap();
    std::fs::set_permissions(root.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
    etcd.start(&program("retcd"), &[]);
    let mut first = PatroniNode::start(root.path(), "first", &etcd);
    first.wait_to_be("/primary");
    let second = PatroniNode::start(root.path(), "second", &etcd);
    second.wait_to_be("/replica");

    etcd.kill();
    etcd.start(&program("retcd"), &[]);
    first.wait_to_be("/primary");
    first.sql("create table stock as select 42 as n");
    wait_until("the row is replicated", || (second.sql("select n from stock") == "42\n").then_some(()));

    first.crash();
    second.wait_to_be("/primary");
    wait_until("it takes writes", || {
        (second.sql("insert into stock values (43)") == "INSERT 0 1\n").then_some(())
    });
}
