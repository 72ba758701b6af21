//! The `edit` command, which copies a stopped member's data dir with changes to its members, peer URLs,
//! alarms or root password. The original is only read, and the command prints how to swap the copy in.

use std::collections::BTreeSet;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use retcd_config::{Url, parse_members};
use retcd_core::PASSWORD_BYTES_MAX;
use retcd_formats::MemberId;
use retcd_repair::{DirDraft, RepairRoute};

use super::{RewriteSource, require_stopped, texts, whole_route};
use crate::utl::Globals;
use crate::utl::input::InputPath;
use crate::utl::output::{Output, warning};
use crate::{Exit, Result};

/// Makes a copy of a stopped member's data dir with other members, URLs, alarms or root password
#[derive(Args)]
#[command(group(ArgGroup::new("changes").required(true).multiple(true)))]
pub(in crate::utl) struct Edit {
    /// The data dir, which is only read
    path: PathBuf,
    /// The dir to make
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// New peer URLs, as in --initial-cluster. A member goes by its name or its id
    #[arg(long, group = "changes", value_name = "MEMBER=URL,...")]
    peer_urls: Option<String>,
    /// Remove all other members. This one must be among them
    #[arg(long, group = "changes", value_name = "MEMBER,...", value_delimiter = ',')]
    keep_members: Vec<String>,
    /// How far to raise the revision if the removed members may have had later writes; 0 leaves it. Unless
    /// given, it is derived from the time
    #[arg(long, value_name = "COUNT", requires = "keep_members")]
    bump_revision: Option<u64>,
    /// Clear all alarms
    #[arg(long, group = "changes")]
    clear_alarms: bool,
    /// Set root's password to the first line of standard input, or ask for it on a terminal
    #[arg(long, group = "changes")]
    reset_root_password: bool,
}

impl Edit {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let input = InputPath::recognise(&self.path, globals.wal_dir.as_deref())?;
        require_stopped(&input)?;
        let dir_contents = input.dir_contents(None)?;
        let route = whole_route(&input, &dir_contents)?;
        let identity = route.identity(&dir_contents, None)?;
        let kept = self.kept(&route, identity.member)?;
        let moved = self.moved(&route)?;
        let password = if self.reset_root_password { Some(read_password()?) } else { None };

        let source = RewriteSource { input: &input, dir_contents: &dir_contents, route: &route };
        let is_alone = kept.len() == 1;
        let bumps = match self.bump_revision {
            Some(count) => count > 0,
            None => may_lose_writes(&route, &kept),
        };
        let mut bump = 0;
        let written = source.rewrite(&self.output_dir, identity, is_alone || bumps, |draft| {
            if !self.keep_members.is_empty() {
                draft.keep_members(&kept);
            }
            if bumps {
                bump = draft.bump_revision(self.bump_revision)?;
            }
            move_members(draft, &moved)?;
            if self.clear_alarms {
                let cleared = draft.clear_alarms()?;
                if cleared == 0 {
                    warning("there was no alarm to clear");
                }
            }
            if let Some(password) = &password {
                draft.set_root_password(password, salt()?)?;
            }
            Ok(())
        })?;
        if !is_alone {
            warning("no other member learns of this edit. Stop them all, and make the same one on each");
        }
        let commands = source.swap_commands(&self.output_dir, globals.wal_dir.as_deref())?;
        let mut remark = String::new();
        if bump > 0 {
            remark += &format!(
                "Raised the revision to {} and marked it compacted, so that clients start over.\n",
                written.revision
            );
        }
        if bump > 0 && !is_alone {
            remark += &format!(
                "Edit the other members with --bump-revision {bump}. Only those whose logs end with the same entry can \
                 join this one; if too few do, keep the best one alone.\n"
            );
        }
        remark +=
            &format!("Wrote {}. To swap it in:\n  {}", self.output_dir.display(), commands.join("\n  "));
        out.done(remark, written.record().with("bump_revision", bump).with("commands", texts(&commands)))
    }

    /// The members that stay, which are all of them unless `--keep-members` is given.
    fn kept(&self, route: &RepairRoute, own: MemberId) -> Result<Vec<MemberId>> {
        let kept: BTreeSet<_> = match &self.keep_members[..] {
            [] => route.cluster.membership.members.keys().copied().collect(),
            names => names.iter().map(|name| route.member_named(name)).collect::<Result<_, _>>()?,
        };
        if !kept.contains(&own) {
            return Err(
                Exit::BadArguments.because(format_args!("this is the dir of member {own}, which must stay"))
            );
        }
        Ok(kept.into_iter().collect())
    }

    /// The members that `--peer-urls` names, each with its new URLs.
    fn moved(&self, route: &RepairRoute) -> Result<Vec<(MemberId, Vec<String>)>> {
        let listed = self.peer_urls.as_deref().map(parse_members).transpose();
        let listed =
            listed.map_err(|cause| Exit::BadArguments.because(format_args!("--peer-urls: {cause}")))?;
        let resolve = |(name, urls): (String, Vec<Url>)| {
            Ok((route.member_named(&name)?, urls.iter().map(Url::to_string).collect()))
        };
        listed.into_iter().flatten().map(resolve).collect()
    }
}

/// Whether the members that are not kept may have acknowledged writes that the others lack.
fn may_lose_writes(route: &RepairRoute, kept: &[MemberId]) -> bool {
    let voters = route.cluster.membership.conf_state().voters;
    let kept_voters = voters.iter().filter(|voter| kept.contains(&MemberId(**voter))).count();
    if kept_voters <= 1 {
        return kept_voters < voters.len();
    }
    // A new leader has every acknowledged write only if each new quorum shares a member with each old one.
    let quorum = |voters: usize| voters / 2 + 1;
    quorum(voters.len()) + quorum(kept_voters) <= voters.len()
}

fn move_members(draft: &mut DirDraft, moved: &[(MemberId, Vec<String>)]) -> Result {
    let members = &mut draft.cluster.membership.members;
    let mut named = BTreeSet::new();
    for (id, urls) in moved {
        if !named.insert(id) {
            return Err(Exit::BadArguments.because(format_args!(
                "--peer-urls has member {id} by both its name and its id; use one of them"
            )));
        }
        let gone = || Exit::BadArguments.because(format_args!("member {id} gets a URL, but is not kept"));
        members.get_mut(id).ok_or_else(gone)?.peer_urls.clone_from(urls);
    }
    let mut seen = BTreeSet::new();
    for url in members.values().flat_map(|member| &member.peer_urls) {
        if !seen.insert(url) {
            return Err(Exit::BadArguments
                .because(format_args!("{url:?} would be there twice; give each member its own")));
        }
    }
    Ok(())
}

fn read_password() -> Result<String> {
    let unreadable = |cause| Exit::InvalidInput.because(format_args!("cannot read the password: {cause}"));
    let mut password = String::new();
    if io::stdin().is_terminal() {
        password = rpassword::prompt_password("New password of root: ").map_err(unreadable)?;
        if rpassword::prompt_password("The same again: ").map_err(unreadable)? != password {
            return Err(Exit::InvalidInput.because("the two passwords differ"));
        }
    } else {
        io::stdin()
            .lock()
            .take(2 * PASSWORD_BYTES_MAX as u64)
            .read_line(&mut password)
            .map_err(unreadable)?;
    }
    let password = password.trim_end_matches(['\r', '\n']);
    if !(1..=PASSWORD_BYTES_MAX).contains(&password.len()) {
        return Err(
            Exit::InvalidInput.because(format_args!("a password takes 1 to {PASSWORD_BYTES_MAX} bytes"))
        );
    }
    Ok(password.to_owned())
}

fn salt() -> Result<[u8; 16]> {
    let mut salt = [0; 16];
    getrandom::fill(&mut salt)
        .map_err(|cause| Exit::Error.because(format_args!("the system gave no random bytes: {cause}")))?;
    Ok(salt)
}
