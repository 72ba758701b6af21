//! The `clone` command, which copies a member or a backup into a cluster of one member on loopback. The copy
//! has new ids and URLs, so it cannot reach the original cluster.

use std::path::PathBuf;

use clap::Args;
use retcd_core::Identity;
use retcd_formats::{Attributes, ClusterId, Member, MemberId};
use retcd_repair::{DirContents, RepairRoute};

use super::{RewriteSource, whole_route};
use crate::utl::Globals;
use crate::utl::files::CountingDisk;
use crate::utl::input::{InputKind, InputPath};
use crate::utl::output::{Output, shell_word};
use crate::{Exit, Result};

/// Makes a one-member copy on loopback that cannot reach the original cluster or its files
#[derive(Args)]
pub(in crate::utl) struct CloneCommand {
    /// A data dir, which may be in use, or a db or a backup
    path: PathBuf,
    /// The dir to make
    new: PathBuf,
    /// The copy's name
    #[arg(long, default_value = "clone")]
    name: String,
    /// Its client port on 127.0.0.1
    #[arg(long, default_value_t = 32379, value_name = "PORT")]
    client_port: u16,
    /// Its peer port on 127.0.0.1
    #[arg(long, default_value_t = 32380, value_name = "PORT")]
    peer_port: u16,
}

impl CloneCommand {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let input = InputPath::recognise(&self.path, globals.wal_dir.as_deref())?;
        let [client_url, peer_url] =
            [self.client_port, self.peer_port].map(|port| format!("http://127.0.0.1:{port}"));
        let peer_urls = vec![peer_url.clone()];
        let client_urls = vec![client_url.clone()];
        let id = MemberId::derive(&peer_urls, "clone");
        let attributes = Attributes { name: self.name.clone(), client_urls };

        let member = Member { id, peer_urls, is_learner: false, attributes };
        let copy = || {
            let (dir_contents, route) = read(&input)?;
            let source = RewriteSource { input: &input, dir_contents: &dir_contents, route: &route };
            let whole_log = true;
            source.rewrite(&self.new, Identity { cluster: ClusterId(0), member: id }, whole_log, |draft| {
                draft.isolate(member.clone());
                Ok(())
            })
        };
        let written = input.retry_while_in_use(copy, |_| true)?;
        let flags = format!(
            "--name {name} --data-dir {} --listen-client-urls {client_url} --advertise-client-urls {client_url} \
             --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} --initial-cluster {name}={peer_url}",
            shell_word(&self.new),
            name = shell_word(self.name.as_ref())
        );
        let remark = format!(
            "Cloned revision {}. Its leases will run out, as nobody renews them. Serve it with etcd {} or:\n  retcd {flags}",
            written.revision, written.version
        );
        out.done(remark, written.record().with("flags", flags))
    }
}

fn read(input: &InputPath) -> Result<(DirContents, RepairRoute)> {
    if let InputKind::Member(_) | InputKind::Folder = input.kind() {
        let dir_contents = input.dir_contents(None)?;
        let route = whole_route(input, &dir_contents)?;
        return Ok((dir_contents, route));
    }
    input.refuse_wal_dir()?;
    let dir_contents = DirContents::of_backup(CountingDisk::for_reading(), &input.db()?)?;
    let route = RepairRoute::exact(&dir_contents)?
        .ok_or_else(|| Exit::Error.because("the backup has applied no entry"))?;
    Ok((dir_contents, route))
}
