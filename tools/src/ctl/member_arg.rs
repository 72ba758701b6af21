//! The argument that stands for a member: its id in hex, as in etcdctl, or its name.
//!
//! A short name such as `db1` is valid hex too. It means the member with that id if there is one, so whatever
//! works in etcdctl keeps its meaning.

use std::fmt;
use std::str::FromStr;

use retcd_client::Client;
use retcd_client::pb::{self, MemberListRequest};

use crate::{Exit, Failure, Result};

/// Ids are random, and nearly always have more hex digits than this. A container's host name has this many.
const HEX_NAME_DIGITS_MAX: usize = 12;

#[derive(Clone)]
pub(super) struct MemberArg(String);

impl MemberArg {
    /// The argument that stands for this member, and can be taken for no name.
    pub fn of(member: &pb::Member) -> MemberArg {
        MemberArg(format!("{:016x}", member.id))
    }

    /// The member's id. An id that no member has is returned all the same, for the cluster to refuse.
    pub async fn resolve(&self, client: &Client) -> Result<u64> {
        if let (Some(id), None) = (self.as_id(), self.as_name()) {
            return Ok(id);
        }
        // Ids are never used again, so a list that is out of date cannot lead to a successor of the same
        // name.
        let members = client.send(MemberListRequest { linearizable: false }).await?.members;
        let found = self.find_in(&members)?.map(|member| member.id);
        found.or(self.as_id()).ok_or_else(|| self.not_found_in(&members))
    }

    /// Fails if several members have this name.
    pub fn find_in<'a>(&self, members: &'a [pb::Member]) -> Result<Option<&'a pb::Member>> {
        if let Some(member) = members.iter().find(|member| Some(member.id) == self.as_id()) {
            return Ok(Some(member));
        }
        let named =
            Vec::from_iter(members.iter().filter(|member| Some(member.name.as_str()) == self.as_name()));
        if named.len() > 1 {
            let ids = Vec::from_iter(named.iter().map(|member| format!("{:x}", member.id)));
            return Err(Exit::BadArguments.because(format_args!(
                "the name {self} is ambiguous: members {} have it; give one of these ids",
                ids.join(", ")
            )));
        }
        Ok(named.first().copied())
    }

    /// The failure for an argument that none of these members matches.
    pub fn not_found_in(&self, members: &[pb::Member]) -> Failure {
        let advice = match members.iter().find(|member| member.name.is_empty()) {
            Some(unstarted) => {
                format!(
                    "member {:x} has no name until it has started, so give its id if you mean it",
                    unstarted.id
                )
            }
            None => "`member list` shows them".to_owned(),
        };
        Exit::BadArguments.because(format_args!("no member has the name or the hex id {self}; {advice}"))
    }

    /// The text, unless it can only be an id.
    pub fn as_name(&self) -> Option<&str> {
        let is_id = self.as_id().is_some() && self.0.len() > HEX_NAME_DIGITS_MAX;
        if is_id { None } else { Some(&self.0) }
    }

    fn as_id(&self) -> Option<u64> {
        u64::from_str_radix(&self.0, 16).ok()
    }
}

impl FromStr for MemberArg {
    type Err = String;

    /// The empty text is refused, since it would match each member that has not started.
    fn from_str(text: &str) -> Result<MemberArg, String> {
        if text.is_empty() {
            return Err("expected a name or an ID in hex, as `member list` shows them".to_owned());
        }
        Ok(MemberArg(text.to_owned()))
    }
}

impl fmt::Display for MemberArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_outranks_a_name_and_a_shared_name_is_refused() {
        let members = [(0xa, "x"), (1, "a"), (2, "db1"), (3, "twin"), (4, "twin"), (5, "8e9e05c52164694d")]
            .map(|(id, name)| pb::Member { id, name: name.to_owned(), ..Default::default() });
        let find = |text: &str| {
            MemberArg(text.to_owned()).find_in(&members).map(|found| found.map(|member| member.id))
        };
        for (text, id) in
            [("a", Some(0xa)), ("x", Some(0xa)), ("db1", Some(2)), ("y", None), ("8e9e05c52164694d", None)]
        {
            assert_eq!(find(text).unwrap(), id, "{text}");
        }
        assert!(find("twin").unwrap_err().message.contains("ambiguous: members 3, 4"));
    }
}
