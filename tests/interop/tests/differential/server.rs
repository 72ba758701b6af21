//! One server under test, called over gRPC or the JSON gateway. Either way, a response is converted to the
//! gateway's JSON so that it can be compared.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use prost_reflect::{DynamicMessage, SerializeOptions};
use retcd_interop::{Client, Verbatim};
use retcd_testkit::Member;
use serde_json::{Value, json};
use tonic::Status;

use crate::calls::Call;

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Grpc,
    Gateway,
}

pub struct Server {
    pub client: Client,
    http: retcd_net::HttpClient,
    route: Route,
    tokens: BTreeMap<String, String>,
    member: Member,
}

impl Server {
    pub fn start(program: &Path, route: Route) -> Server {
        let mut member = Member::new();
        retcd_interop::start(
            &mut member,
            program,
            "3.7",
            &["--bcrypt-cost=4", "--log-level=error", "--auth-token-ttl=3600"],
        );
        let tokens = BTreeMap::from([("forged".to_owned(), "abcdefghijklmnop.1".to_owned())]);
        Server {
            client: Client::of(&member),
            http: retcd_net::HttpClient::new(Default::default()),
            route,
            tokens,
            member,
        }
    }

    pub fn request<T>(&self, user: &str, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Some(token) = self.tokens.get(user) {
            request.metadata_mut().insert("token", token.parse().unwrap());
        }
        request
    }

    pub fn call(&mut self, user: &str, call: &Call) -> Value {
        let mut answer = match gateway_path(call.method.name()).filter(|_| self.route == Route::Gateway) {
            Some(path) => self.client.wait(self.over_gateway(user, path, call)),
            None => self
                .client
                .wait(self.over_grpc(user, call))
                .unwrap_or_else(|status| json!({"code": status.code() as i32, "message": status.message()})),
        };
        if let Some(token) = answer["token"].as_str() {
            let name = call.request.get_field_by_name("name").unwrap();
            self.tokens.insert(name.as_str().unwrap().to_owned(), token.to_owned());
        }
        if call.method.name() == "LeaseTimeToLive" && answer.get("grantedTTL").is_some() {
            let [left, granted] =
                ["TTL", "grantedTTL"].map(|field| answer[field].as_str().unwrap().parse::<i64>().unwrap());
            answer["TTL"] = (granted - 600..=granted).contains(&left).into();
        }
        // etcd lists these in the order of a hash map, or of deadlines.
        for unordered in ["keys", "leases", "alarms"] {
            if let Some(Value::Array(items)) = answer.get_mut(unordered) {
                items.sort_by_key(Value::to_string);
            }
        }
        blur(&mut answer);
        answer
    }

    async fn over_grpc(&self, user: &str, call: &Call) -> Result<Value, Status> {
        let mut grpc = tonic::client::Grpc::new(self.client.channel());
        grpc.ready().await.unwrap();
        let path = format!("/{}/{}", call.method.parent_service().full_name(), call.method.name());
        let request = self.request(user, call.request.encode_to_vec());
        let mut messages =
            grpc.server_streaming(request, path.parse().unwrap(), Verbatim).await?.into_inner();
        // Merged, the chunks of a RangeStream are one response.
        let mut merged = DynamicMessage::new(call.method.output());
        while let Some(message) = messages.message().await? {
            merged.merge(&*message).unwrap();
        }
        Ok(to_json(&merged))
    }

    async fn over_gateway(&self, user: &str, path: &str, call: &Call) -> Value {
        let mut request = http::Request::post(format!("/v3/{path}"));
        if let Some(token) = self.tokens.get(user) {
            request = request.header("Authorization", token);
        }
        let request = request.body(to_json(&call.request).to_string().into()).unwrap();
        let response = self.http.send(&self.member.client_url().parse().unwrap(), request).await.unwrap();
        let status = response.status().as_u16();
        let mut answer: Value =
            serde_json::from_slice(&response.into_body().collect(usize::MAX).await.unwrap()).unwrap();
        answer["http_status"] = status.into();
        answer
    }
}

fn to_json(message: &DynamicMessage) -> Value {
    let options = SerializeOptions::new().use_proto_field_name(true);
    message.serialize_with_options(serde_json::value::Serializer, &options).unwrap()
}

/// Replaces ids, terms and tokens by `true`, so that only their presence is compared.
fn blur(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                blur(item);
            }
        }
        Value::Object(fields) => {
            for (name, field) in fields {
                match name.as_str() {
                    "cluster_id" | "member_id" | "raft_term" | "token" => *field = true.into(),
                    _ => blur(field),
                }
            }
        }
        _ => {}
    }
}

fn gateway_path(method: &str) -> Option<&'static str> {
    let paths = "Range kv/range Put kv/put DeleteRange kv/deleterange Txn kv/txn Compact kv/compaction \
        LeaseGrant lease/grant LeaseRevoke lease/revoke LeaseKeepAlive lease/keepalive LeaseTimeToLive kv/lease/timetolive \
        LeaseLeases lease/leases HashKV maintenance/hashkv Alarm maintenance/alarm AuthStatus auth/status \
        AuthEnable auth/enable AuthDisable auth/disable Authenticate auth/authenticate UserAdd auth/user/add \
        UserDelete auth/user/delete UserChangePassword auth/user/changepw UserGet auth/user/get UserList auth/user/list \
        UserGrantRole auth/user/grant UserRevokeRole auth/user/revoke RoleAdd auth/role/add RoleDelete auth/role/delete \
        RoleGet auth/role/get RoleList auth/role/list RoleGrantPermission auth/role/grant \
        RoleRevokePermission auth/role/revoke Lock lock/lock Unlock lock/unlock Campaign election/campaign \
        Proclaim election/proclaim Leader election/leader Resign election/resign";
    let path = paths.split_whitespace().skip_while(|word| *word != method).nth(1);
    assert!(path.is_some() || method == "RangeStream");
    path
}
