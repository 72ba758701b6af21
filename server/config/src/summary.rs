//! Lists the settings that differ from their defaults, for the log. Secret values are hidden.

use crate::table::SETTINGS;
use crate::{MemberConfig, is_secret};

impl MemberConfig {
    /// Each setting that differs from its default, as `name=value`, from whichever source it came.
    pub fn non_default_settings(&self) -> Vec<String> {
        let defaults = MemberConfig::default();
        let mut settings = Vec::new();
        for setting in SETTINGS {
            let value = format!("{:?}", (setting.value)(self));
            if value == format!("{:?}", (setting.value)(&defaults)) {
                continue;
            }
            let name = setting.name();
            let value =
                value.strip_prefix("Some(").and_then(|inner| inner.strip_suffix(')')).unwrap_or(&value);
            let value = if is_secret(&name) { "<hidden>" } else { value.trim_matches('"') };
            settings.push(format!("{name}={value}"));
        }
        settings
    }
}
