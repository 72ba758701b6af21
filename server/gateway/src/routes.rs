//! The table of the gateway's paths, each with the gRPC method that it calls.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MethodDescriptor};

const PREFIXES: [&str; 2] = ["/v3/", "/v3beta/"];

const PATHS: [(&str, &str); 51] = [
    ("kv/range", "Range"),
    ("kv/put", "Put"),
    ("kv/deleterange", "DeleteRange"),
    ("kv/txn", "Txn"),
    ("kv/compaction", "Compact"),
    ("watch", "Watch"),
    ("lease/grant", "LeaseGrant"),
    ("lease/revoke", "LeaseRevoke"),
    ("lease/keepalive", "LeaseKeepAlive"),
    ("lease/timetolive", "LeaseTimeToLive"),
    ("lease/leases", "LeaseLeases"),
    ("kv/lease/revoke", "LeaseRevoke"),
    ("kv/lease/timetolive", "LeaseTimeToLive"),
    ("kv/lease/leases", "LeaseLeases"),
    ("cluster/member/add", "MemberAdd"),
    ("cluster/member/remove", "MemberRemove"),
    ("cluster/member/update", "MemberUpdate"),
    ("cluster/member/list", "MemberList"),
    ("cluster/member/promote", "MemberPromote"),
    ("maintenance/alarm", "Alarm"),
    ("maintenance/status", "Status"),
    ("maintenance/defragment", "Defragment"),
    ("maintenance/hash", "Hash"),
    ("maintenance/hashkv", "HashKV"),
    ("maintenance/snapshot", "Snapshot"),
    ("maintenance/transfer-leadership", "MoveLeader"),
    ("maintenance/downgrade", "Downgrade"),
    ("auth/enable", "AuthEnable"),
    ("auth/disable", "AuthDisable"),
    ("auth/status", "AuthStatus"),
    ("auth/authenticate", "Authenticate"),
    ("auth/user/add", "UserAdd"),
    ("auth/user/get", "UserGet"),
    ("auth/user/list", "UserList"),
    ("auth/user/delete", "UserDelete"),
    ("auth/user/changepw", "UserChangePassword"),
    ("auth/user/grant", "UserGrantRole"),
    ("auth/user/revoke", "UserRevokeRole"),
    ("auth/role/add", "RoleAdd"),
    ("auth/role/get", "RoleGet"),
    ("auth/role/list", "RoleList"),
    ("auth/role/delete", "RoleDelete"),
    ("auth/role/grant", "RoleGrantPermission"),
    ("auth/role/revoke", "RoleRevokePermission"),
    ("lock/lock", "Lock"),
    ("lock/unlock", "Unlock"),
    ("election/campaign", "Campaign"),
    ("election/proclaim", "Proclaim"),
    ("election/leader", "Leader"),
    ("election/observe", "Observe"),
    ("election/resign", "Resign"),
];

static METHODS: LazyLock<HashMap<&str, MethodDescriptor>> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(retcd_formats::DESCRIPTORS).expect("the build made them");
    let named =
        |name| pool.services().find_map(|service| service.methods().find(|method| method.name() == name));
    PATHS.into_iter().map(|(path, name)| (path, named(name).expect("the table names real calls"))).collect()
});

/// Whether the gateway answers for this path, if only to say that there is no such call.
pub fn covers(path: &str) -> bool {
    PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

pub(crate) fn find(path: &str) -> Option<&'static MethodDescriptor> {
    METHODS.get(PREFIXES.iter().find_map(|prefix| path.strip_prefix(prefix))?)
}
