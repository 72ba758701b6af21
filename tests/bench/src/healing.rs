//! Measures how long a member of a cluster takes to get a sound db. retcd heals a damaged follower. etcd has
//! no such thing, so it gets a new member, which is what its operator would do.

use std::fs::File;
use std::io::{self, Error};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use retcd_formats::etcdserverpb::{
    HashRequest, MemberAddRequest, RangeRequest, RangeResponse, StatusRequest,
};
use retcd_interop::Client;
use retcd_testkit::Member;

use crate::large_writes::verify;
use crate::report::Sample;
use crate::servers::QUOTA_FLAG;
use crate::trial::Trial;
use crate::{keys, process};

pub const ROW: &str = "heal-1g";

/// A value of 10 KiB takes about three pages, so these make a db of about 1 GB.
const KEYS: u64 = 80_000;
const PAGE_BYTES: usize = 4096;
const CALL_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PATIENCE: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

impl Trial<'_> {
    pub fn time_to_a_sound_db(&self) -> io::Result<Vec<Sample>> {
        self.fill(KEYS)?;
        for member in &self.servers.members {
            wait_for_first_key(&Client::of(member))?;
        }
        let is_retcd = self.servers.program.ends_with("retcd");
        let took = if is_retcd { self.time_to_heal()? } else { self.time_to_join()? };
        Ok(vec![Sample::Cost("until the member serves, s".into(), took.as_secs_f64())])
    }

    fn time_to_heal(&self) -> io::Result<Duration> {
        let follower = self.follower()?;
        let client = Client::of(follower);
        // The Hash call commits the db, so that the value is no longer served from memory.
        client.attempt(CALL_PATIENCE, client.maintenance().hash(HashRequest {})).map_err(Error::other)?;
        damage_first_value(&self.servers.db_of(follower))?;

        let start = Instant::now();
        match read_first_key(&client) {
            Ok(_) => return Err(Error::other("the read of a damaged value did not fail")),
            Err(cause) if !cause.to_string().contains("does not match its checksum") => return Err(cause),
            Err(_) => {}
        }
        wait_for_first_key(&client)?;
        Ok(start.elapsed())
    }

    fn time_to_join(&self) -> io::Result<Duration> {
        let dir = self.site.scratch()?;
        let mut new = Member::on(dir.path().join("data"));
        let mut entries = Vec::new();
        for member in self.servers.members.iter().chain([&new]) {
            entries.push(format!("{}={}", member.name(), member.peer_url()));
        }
        let initial_cluster = format!("--initial-cluster={}", entries.join(","));
        let client = Client::of(&self.servers.members[0]);
        let request = MemberAddRequest { peer_ur_ls: vec![new.peer_url()], is_learner: false };

        // etcd refuses this until its members have been connected for some seconds, which does not count.
        let start = retry("the member was not added", || {
            let start = Instant::now();
            client
                .attempt(CALL_PATIENCE, client.cluster().member_add(request.clone()))
                .map_err(Error::other)?;
            Ok(start)
        })?;
        process::pin(&[self.site.cores.server])?;
        new.spawn(&self.servers.program, &[&initial_cluster, "--initial-cluster-state=existing", QUOTA_FLAG]);
        process::pin(&[self.site.cores.load])?;
        wait_for_first_key(&Client::of(&new))?;
        Ok(start.elapsed())
    }

    fn follower(&self) -> io::Result<&Member> {
        for member in &self.servers.members {
            let client = Client::of(member);
            let call = client.attempt(CALL_PATIENCE, client.maintenance().status(StatusRequest {}));
            let status = call.map_err(Error::other)?;
            if status.header.is_some_and(|header| header.member_id != status.leader) {
                return Ok(member);
            }
        }
        Err(Error::other("no member is a follower"))
    }
}

/// Flips one byte of the first key's value. Free pages may hold old copies of it, which look the same, so it
/// does this to each copy.
fn damage_first_value(db: &Path) -> io::Result<()> {
    let db = File::options().read(true).write(true).open(db)?;
    // A value is its key, repeated. It is longer than two pages, so some page begins with a part of it.
    let key = keys::key(0);
    let part = key.repeat(2);
    let mut head = vec![0; part.len() + key.len()];
    let mut was_in_value = false;
    for page_start in (0..db.metadata()?.len()).step_by(PAGE_BYTES) {
        db.read_exact_at(&mut head, page_start)?;
        let found = head.windows(part.len()).position(|window| window == part.as_slice());
        if let Some(place) = found
            && !was_in_value
        {
            db.write_all_at(&[head[place] ^ 1], page_start + place as u64)?;
        }
        was_in_value = found.is_some();
    }
    Ok(())
}

/// The read is linearizable.
fn read_first_key(client: &Client) -> io::Result<RangeResponse> {
    let request = RangeRequest { key: keys::key(0), ..Default::default() };
    client.attempt(CALL_PATIENCE, client.kv().range(request)).map_err(Error::other)
}

/// Reads until there is an answer, which must be right.
fn wait_for_first_key(client: &Client) -> io::Result<()> {
    let answer = retry("the member did not serve the key", || read_first_key(client))?;
    verify(&answer.kvs, 1)
}

fn retry<T>(failure: &str, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(outcome) => return Ok(outcome),
            Err(cause) if start.elapsed() > RETRY_PATIENCE => {
                return Err(Error::other(format!("{failure} within {RETRY_PATIENCE:?}: {cause}")));
            }
            Err(_) => thread::sleep(RETRY_INTERVAL),
        }
    }
}
