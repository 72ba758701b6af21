//! The JSON messages and error codes of etcd's v2 keys API, as far as discovery uses them. The client and the
//! service share them.

use serde::{Deserialize, Serialize};

pub const INDEX_HEADER: &str = "x-etcd-index";
pub const KEY_NOT_FOUND: u32 = 100;
pub const KEY_EXISTS: u32 = 105;
pub const INVALID_FIELD: u32 = 209;
pub const INTERNAL: u32 = 300;

#[derive(Serialize, Deserialize)]
pub struct V2Response {
    pub action: String,
    pub node: V2Node,
}

/// A key, or a directory with its children in `nodes`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct V2Node {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dir: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<V2Node>,
    pub modified_index: u64,
    pub created_index: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct V2Error {
    pub error_code: u32,
    pub message: String,
    #[serde(default)]
    pub cause: String,
    #[serde(default)]
    pub index: u64,
}
