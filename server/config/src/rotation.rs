//! Parses `--log-rotation-config-json`, and tells which items of `--log-outputs` are files. The rotation
//! itself is in the telemetry crate.

use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::MemberConfig;

const MEBIBYTES_DEFAULT: u64 = 100;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogRotation {
    pub file_bytes_max: u64,
    pub age_max: Option<Duration>,
    pub backups_max: Option<usize>,
    /// Whether the time in a backup's name is local time instead of UTC.
    pub uses_local_time: bool,
    pub compresses: bool,
}

impl MemberConfig {
    /// The rules for rotating the log, or `None` if rotation is off.
    pub fn log_rotation(&self) -> Result<Option<LogRotation>, String> {
        if !self.enable_log_rotation {
            return Ok(None);
        }
        self.read_rotation(&mut Vec::new()).map(Some)
    }

    pub(crate) fn log_file_count(&self) -> usize {
        self.log_outputs.iter().filter_map(|output| file_of(output)).count()
    }

    pub(crate) fn read_rotation(&self, warnings: &mut Vec<String>) -> Result<LogRotation, String> {
        let fields: Map<String, Value> = serde_json::from_str(&self.log_rotation_config_json)
            .map_err(|cause| format!("--log-rotation-config-json is not a JSON object: {cause}"))?;
        let mut rotation = LogRotation { file_bytes_max: MEBIBYTES_DEFAULT << 20, ..LogRotation::default() };
        for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let wrong = |kind| format!("{key} in --log-rotation-config-json must be {kind}, not {value}");
            let limit = || {
                let count = value.as_i64().ok_or_else(|| wrong("a count"))?;
                Ok::<_, String>(u64::try_from(count).ok().filter(|count| *count > 0))
            };
            let switch = || value.as_bool().ok_or_else(|| wrong("true or false"));
            match key.to_ascii_lowercase().as_str() {
                "maxsize" => {
                    rotation.file_bytes_max = limit()?.unwrap_or(MEBIBYTES_DEFAULT).saturating_mul(1 << 20)
                }
                "maxage" => {
                    rotation.age_max = limit()?.map(|days| Duration::from_secs(days.saturating_mul(86_400)))
                }
                "maxbackups" => rotation.backups_max = limit()?.map(|count| count as usize),
                "localtime" => rotation.uses_local_time = switch()?,
                "compress" => rotation.compresses = switch()?,
                _ => warnings.push(format!("the key {key:?} of --log-rotation-config-json has no effect")),
            }
        }
        Ok(rotation)
    }
}

/// The file that an item of `--log-outputs` names, if it names one.
pub fn file_of(output: &str) -> Option<&Path> {
    let is_stream = matches!(output, "default" | "stderr" | "stdout" | "systemd/journal");
    (!is_stream).then(|| Path::new(output.strip_prefix("file://").unwrap_or(output)))
}
