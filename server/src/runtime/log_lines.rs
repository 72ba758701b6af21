//! Logs the changes of the members, of the cluster's version and of the alarms. They are found by comparing
//! two states that apply has published.

use retcd_core::{Alarms, Cluster, Identity};
use retcd_formats::etcdserverpb::{AlarmMember, AlarmType};
use retcd_formats::{EtcdVersion, Member, MemberId};
use tracing::{info, warn};

pub fn log_added_member(own: Identity, member: &Member) {
    info!(
        "cluster-id" = %own.cluster,
        "local-member-id" = %own.member,
        "added-peer-id" = %member.id,
        "added-peer-peer-urls" = ?member.peer_urls,
        "added-peer-is-learner" = member.is_learner,
        "added member"
    );
}

pub(super) fn log_member_changes(own: Identity, before: &Cluster, after: &Cluster) {
    for (id, member) in &after.membership.members {
        let Some(old) = before.member(*id) else {
            log_added_member(own, member);
            continue;
        };
        if before.membership.learners.contains(id) && after.membership.voters.contains(id) {
            info!("cluster-id" = %own.cluster, "local-member-id" = %own.member, "promoted-member-id" = %id, "promote member");
        }
        if old.peer_urls != member.peer_urls {
            info!(
                "cluster-id" = %own.cluster,
                "local-member-id" = %own.member,
                "updated-remote-peer-id" = %id,
                "updated-remote-peer-urls" = ?member.peer_urls,
                "updated-remote-peer-is-learner" = member.is_learner,
                "updated member"
            );
        }
        if old.is_learner && !member.is_learner && after.membership.learners.contains(id) {
            warn!(
                "member-id" = %id,
                "this release of etcd clears a learner's flag when it is updated; the member is still a learner, and \
                 cannot be promoted. Remove it, and add it again"
            );
        }
    }
    for (id, member) in before.membership.members.iter().filter(|(id, _)| after.member(**id).is_none()) {
        info!(
            "cluster-id" = %own.cluster,
            "local-member-id" = %own.member,
            "removed-remote-peer-id" = %id,
            "removed-remote-peer-urls" = ?member.peer_urls,
            "removed-remote-peer-is-learner" = member.is_learner,
            "removed member"
        );
    }
}

pub(super) fn log_version_change(own: Identity, before: &Cluster, after: &Cluster) {
    let Some(version) = after.version() else { return };
    if before.version() == Some(version) {
        return;
    }
    let way_back = format!("etcd {version} can take this data dir");
    match before.version() {
        None => {
            info!("cluster-id" = %own.cluster, "local-member-id" = %own.member, "cluster-version" = %version, "way-back" = way_back, "set initial cluster version")
        }
        Some(from) => {
            info!("cluster-id" = %own.cluster, "local-member-id" = %own.member, %from, to = %version, "way-back" = way_back, "updated cluster version")
        }
    }
    if let Some(storage_version) = EtcdVersion::storage_version(version) {
        info!("new-storage-version" = %storage_version, "updated storage version");
    }
    if after.downgrade_target() == Some(version.version()) {
        info!("target-version" = %version, "The server is ready to downgrade");
    }
}

/// Logs the alarms that have been raised or disarmed. `before` is `None` at a start, so that every alarm in
/// the db is logged.
pub(super) fn log_alarm_changes(before: Option<&Alarms>, after: &Alarms) {
    let old = before.map(|alarms| alarms.list(0)).unwrap_or_default();
    let new = after.list(0);
    // A client can make the lists long, so they are searched by halves. They are sorted by this key.
    let key = |alarm: &AlarmMember| (alarm.alarm, alarm.member_id);
    let lacks =
        |list: &[AlarmMember], alarm: &AlarmMember| list.binary_search_by_key(&key(alarm), key).is_err();
    for raised in new.iter().filter(|alarm| lacks(&old, alarm)) {
        let advice = match raised.alarm() {
            AlarmType::Corrupt => {
                "reads and writes of keys may be refused until it is disarmed; run `retcdctl doctor`"
            }
            _ => "writes that need space are refused until it is disarmed; run `retcdctl doctor`",
        };
        warn!(
            alarm = raised.alarm().as_str_name(),
            from = %MemberId(raised.member_id),
            "raised-before-start" = before.is_none(),
            advice,
            "alarm raised"
        );
    }
    for disarmed in old.iter().filter(|alarm| lacks(&new, alarm)) {
        warn!(alarm = disarmed.alarm().as_str_name(), from = %MemberId(disarmed.member_id), "alarm disarmed");
    }
}
