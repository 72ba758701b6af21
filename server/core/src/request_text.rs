//! Describes a request for the log, in the form that etcd uses. The text has its keys and names, and never a
//! value or a password.
//!
//! Every call is described before anyone knows whether it will be slow, so this is kept cheap: the text is
//! bounded, and a plain key is copied in one piece.

use std::fmt::Write as _;

use retcd_formats::etcdserverpb::compare::TargetUnion;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, DeleteRangeRequest, PutRequest, RangeRequest, TxnRequest};
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{LeaseId, Payload, raftpb};

use crate::WriteRequest;

/// A longer key or name is cut here, and followed by `...`.
const NAME_BYTES_MAX: usize = 256;
/// No further operation of a transaction is shown once the text is this long. That also bounds the recursion.
const TEXT_BYTES_MAX: usize = 1024;

struct RequestText(String);

pub fn of_range(range: &RangeRequest) -> String {
    RequestText::build(|text| text.range(range))
}

pub fn of_txn(txn: &TxnRequest) -> String {
    RequestText::build(|text| text.txn(txn))
}

pub fn of_write(write: WriteRequest<'_>) -> String {
    RequestText::build(|text| match write {
        WriteRequest::Store(request) => text.store(request),
        WriteRequest::Admin(request) => text.admin(request),
    })
}

/// Describes the request in a log entry. Returns `None` for an entry that holds no request.
pub fn of_entry(entry: &raftpb::Entry) -> Option<String> {
    let described = Payload::visit(entry, |payload| {
        let Payload::Request(request) = payload else { return None };
        let write = request
            .store_request
            .as_ref()
            .map(WriteRequest::Store)
            .or(request.admin_request.as_ref().map(WriteRequest::Admin));
        write.map(of_write)
    });
    described.ok()?
}

/// Formats a key or a name as a log field of its own. Bytes that are not UTF-8 become `\xNN`; the log escapes
/// the rest.
pub fn of_name(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name[..name.len().min(NAME_BYTES_MAX)].utf8_chunks() {
        text.push_str(chunk.valid());
        _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    if name.len() > NAME_BYTES_MAX {
        text.push_str("...");
    }
    text
}

impl RequestText {
    fn build(describe: impl FnOnce(&mut RequestText)) -> String {
        let mut text = RequestText(String::with_capacity(128));
        describe(&mut text);
        text.0
    }

    fn store(&mut self, request: &StoreRequest) {
        match request {
            StoreRequest::Range(range) => self.nested("range", |text| text.range(range)),
            StoreRequest::Put(put) => self.nested("put", |text| text.put(put)),
            StoreRequest::DeleteRange(delete) => {
                self.nested("delete_range", |text| text.delete_range(delete))
            }
            StoreRequest::Txn(txn) => self.nested("txn", |text| text.txn(txn)),
            StoreRequest::Compaction(compaction) => {
                self.nested("compaction", |text| text.number("revision", compaction.revision))
            }
            StoreRequest::LeaseGrant(grant) => self.nested("lease_grant", |text| {
                text.number("ttl", grant.ttl);
                text.lease(LeaseId(grant.id));
            }),
            StoreRequest::LeaseRevoke(revoke) => {
                self.nested("lease_revoke", |text| text.lease(LeaseId(revoke.id)))
            }
            StoreRequest::Alarm(alarm) => self.nested("alarm", |text| {
                text.word("action", alarm.action().as_str_name());
                text.word("alarm", alarm.alarm().as_str_name());
            }),
            StoreRequest::LeaseCheckpoint(_) => self.nested("lease_checkpoint", |_| {}),
            StoreRequest::V2(_) => self.nested("v2", |_| {}),
        }
    }

    fn admin(&mut self, request: &AdminRequest) {
        let (kind, user, role): (_, &[u8], &[u8]) = match request {
            AdminRequest::AuthEnable(_) => ("auth_enable", b"", b""),
            AdminRequest::AuthDisable(_) => ("auth_disable", b"", b""),
            AdminRequest::AuthStatus(_) => ("auth_status", b"", b""),
            AdminRequest::Authenticate(login) => ("authenticate", &login.name, b""),
            AdminRequest::UserAdd(add) => ("auth_user_add", &add.name, b""),
            AdminRequest::UserDelete(user) => ("auth_user_delete", &user.name, b""),
            AdminRequest::UserGet(user) => ("auth_user_get", &user.name, b""),
            AdminRequest::UserChangePassword(change) => ("auth_user_change_password", &change.name, b""),
            AdminRequest::UserGrantRole(grant) => ("auth_user_grant_role", &grant.user, &grant.role),
            AdminRequest::UserRevokeRole(revoke) => ("auth_user_revoke_role", &revoke.name, &revoke.role),
            AdminRequest::UserList(_) => ("auth_user_list", b"", b""),
            AdminRequest::RoleList(_) => ("auth_role_list", b"", b""),
            AdminRequest::RoleAdd(role) => ("auth_role_add", b"", &role.name),
            AdminRequest::RoleDelete(named) => ("auth_role_delete", b"", &named.role),
            AdminRequest::RoleGet(named) => ("auth_role_get", b"", &named.role),
            AdminRequest::RoleGrantPermission(grant) => ("auth_role_grant_permission", b"", &grant.name),
            AdminRequest::RoleRevokePermission(revoke) => ("auth_role_revoke_permission", b"", &revoke.role),
            AdminRequest::ClusterVersionSet(_) => ("cluster_version_set", b"", b""),
            AdminRequest::MemberAttributesSet(_) => ("cluster_member_attr_set", b"", b""),
            AdminRequest::DowngradeSet(_) => ("downgrade_info_set", b"", b""),
            AdminRequest::DowngradeVersionTest(_) => ("downgrade_version_test", b"", b""),
        };
        self.nested(kind, |text| {
            text.quoted("name", user);
            text.quoted("role", role);
        });
    }

    fn range(&mut self, range: &RangeRequest) {
        self.quoted("key", &range.key);
        self.quoted("range_end", &range.range_end);
        self.number("limit", range.limit);
        self.number("revision", range.revision);
        if range.sort_order != 0 || range.sort_target != 0 {
            self.word("sort_order", range.sort_order().as_str_name());
            self.word("sort_target", range.sort_target().as_str_name());
        }
        self.flag("serializable", range.serializable);
        self.flag("keys_only", range.keys_only);
        self.flag("count_only", range.count_only);
        self.number("min_mod_revision", range.min_mod_revision);
        self.number("max_mod_revision", range.max_mod_revision);
        self.number("min_create_revision", range.min_create_revision);
        self.number("max_create_revision", range.max_create_revision);
    }

    fn put(&mut self, put: &PutRequest) {
        self.quoted("key", &put.key);
        self.number("value_size", put.value.len() as i64);
        self.lease(LeaseId(put.lease));
        self.flag("prev_kv", put.prev_kv);
    }

    fn delete_range(&mut self, delete: &DeleteRangeRequest) {
        self.quoted("key", &delete.key);
        self.quoted("range_end", &delete.range_end);
        self.flag("prev_kv", delete.prev_kv);
    }

    fn txn(&mut self, txn: &TxnRequest) {
        self.list("compare", &txn.compare, RequestText::compare);
        for (branch, operations) in [("success", &txn.success), ("failure", &txn.failure)] {
            self.list(branch, operations, |text, operation| match &operation.request {
                Some(Request::RequestRange(range)) => text.nested("request_range", |text| text.range(range)),
                Some(Request::RequestPut(put)) => text.nested("request_put", |text| text.put(put)),
                Some(Request::RequestDeleteRange(delete)) => {
                    text.nested("request_delete_range", |text| text.delete_range(delete))
                }
                Some(Request::RequestTxn(txn)) => text.nested("request_txn", |text| text.txn(txn)),
                None => {}
            });
        }
    }

    /// Describes a comparison. If the key's value is compared, the value that it is compared with is left
    /// out.
    fn compare(&mut self, compare: &Compare) {
        self.word("target", compare.target().as_str_name());
        self.quoted("key", &compare.key);
        self.quoted("range_end", &compare.range_end);
        match compare.target_union {
            Some(TargetUnion::Version(version)) => self.number("version", version),
            Some(TargetUnion::CreateRevision(revision)) => self.number("create_revision", revision),
            Some(TargetUnion::ModRevision(revision)) => self.number("mod_revision", revision),
            Some(TargetUnion::Lease(id)) => self.lease(LeaseId(id)),
            Some(TargetUnion::Value(_)) | None => {}
        }
    }

    fn list<T>(&mut self, field: &str, items: &[T], describe: impl Fn(&mut RequestText, &T)) {
        for (shown, item) in items.iter().enumerate() {
            if self.0.len() >= TEXT_BYTES_MAX {
                self.begin(field);
                _ = write!(self.0, "<{} more>", items.len() - shown);
                return;
            }
            self.nested(field, |text| describe(text, item));
        }
    }

    fn nested(&mut self, field: &str, describe: impl FnOnce(&mut RequestText)) {
        self.word(field, "<");
        describe(self);
        self.0.push('>');
    }

    /// Adds a field of bytes in quotes. Like a number or a flag, it is left out if it has its default value.
    fn quoted(&mut self, field: &str, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.word(field, "\"");
        let shown = &bytes[..bytes.len().min(NAME_BYTES_MAX)];
        let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
        match str::from_utf8(shown) {
            Ok(plain) if shown.iter().all(is_plain) => self.0.push_str(plain),
            _ => self.0.extend(shown.escape_ascii().map(char::from)),
        }
        self.0.push_str(if shown.len() < bytes.len() { "\"..." } else { "\"" });
    }

    fn number(&mut self, field: &str, number: i64) {
        if number != 0 {
            self.begin(field);
            _ = write!(self.0, "{number}");
        }
    }

    /// Adds a lease id in hexadecimal, as etcdctl shows and takes it.
    fn lease(&mut self, id: LeaseId) {
        if id != LeaseId::NONE {
            self.begin("lease");
            _ = write!(self.0, "{:x}", id.0);
        }
    }

    fn flag(&mut self, field: &str, is_set: bool) {
        if is_set {
            self.word(field, "true");
        }
    }

    fn word(&mut self, field: &str, word: &str) {
        self.begin(field);
        self.0.push_str(word);
    }

    fn begin(&mut self, field: &str) {
        if !self.0.is_empty() && !self.0.ends_with('<') {
            self.0.push(' ');
        }
        self.0.push_str(field);
        self.0.push(':');
    }
}

#[cfg(test)]
mod tests {
    use retcd_formats::etcdserverpb::RequestOp;
    use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
    use retcd_formats::logpb::UserAdd;

    use super::*;

    fn put(key: &[u8]) -> RequestOp {
        let put =
            PutRequest { key: key.to_vec().into(), value: "secret".into(), lease: 31, ..Default::default() };
        RequestOp { request: Some(Request::RequestPut(put)) }
    }

    #[test]
    fn keys_are_escaped_and_values_and_passwords_are_left_out() {
        let compare = Compare {
            key: "a".into(),
            target: CompareTarget::Value.into(),
            target_union: Some(TargetUnion::Value("secret".into())),
            ..Default::default()
        };
        let txn = TxnRequest { compare: vec![compare], success: vec![put(b"\"\n\xff")], failure: Vec::new() };
        assert_eq!(
            of_txn(&txn),
            r#"compare:<target:VALUE key:"a"> success:<request_put:<key:"\"\n\xff" value_size:6 lease:1f>>"#
        );
        let add = UserAdd { name: "app".into(), password: "secret".into(), ..Default::default() };
        assert_eq!(
            of_write(WriteRequest::Admin(&AdminRequest::UserAdd(add))),
            r#"auth_user_add:<name:"app">"#
        );
        assert_eq!(of_name(b"caf\xc3\xa9\xff"), "caf\u{e9}\\xff");
    }

    #[test]
    fn the_text_is_bounded_however_large_or_deep_the_request() {
        let mut txn = TxnRequest { success: vec![put(&[0xff; 100_000]); 128], ..Default::default() };
        assert!(of_txn(&txn).ends_with(r#"\xff"... value_size:6 lease:1f>> success:<127 more>"#));
        for _ in 0..500 {
            let nested = RequestOp { request: Some(Request::RequestTxn(txn)) };
            txn = TxnRequest { failure: vec![nested], ..Default::default() };
        }
        assert!(of_txn(&txn).len() < 2 * TEXT_BYTES_MAX);
        assert_eq!(of_name(&[b'n'; 30_000]).len(), NAME_BYTES_MAX + "...".len());
    }
}
