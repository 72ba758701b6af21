//! Reads the `ETCD_*` and `RETCD_*` environment variables. An unknown variable causes a warning, never an
//! error.

use crate::names::{self, GivenValue, KnownFlag, ValueSource};
use crate::text::did_you_mean;

/// An empty variable counts as unset.
pub(crate) fn read(env: &[(String, String)], warnings: &mut Vec<String>) -> Vec<GivenValue> {
    let mut entries = Vec::new();
    for (variable, text) in env {
        let is_ours = variable.starts_with("ETCD_") || variable.starts_with("RETCD_");
        if !is_ours || text.is_empty() || variable == "ETCD_UNSUPPORTED_ARCH" {
            continue;
        }
        match KnownFlag::all().find(|target| target.variable() == *variable) {
            // Images and install scripts use this name for the release they ship.
            Some(_) if variable == "ETCD_VERSION" => {
                warnings
                    .push("ETCD_VERSION is ignored; RETCD_ETCD_VERSION chooses the version to act as".into());
            }
            Some(target) => {
                entries.push(GivenValue {
                    target,
                    text: text.clone(),
                    items: Vec::new(),
                    source: ValueSource::Variable,
                    place: variable.clone(),
                });
            }
            // The value is left out: it may be someone's password.
            None => {
                let hint = did_you_mean(variable, names::current().map(KnownFlag::variable));
                warnings.push(format!("unrecognized environment variable {variable}{hint}"));
            }
        }
    }
    entries
}
