//! Passes what raft-rs logs through `slog` on to `tracing`. Its debug and trace lines are dropped, since they
//! would put keys and values into the log.

use std::fmt::{self, Write};

use slog::KV;

pub(super) fn logger() -> slog::Logger {
    slog::Logger::root(TracingDrain, slog::o!())
}

struct TracingDrain;

impl slog::Drain for TracingDrain {
    type Ok = ();
    type Err = slog::Never;

    fn log(&self, record: &slog::Record<'_>, _: &slog::OwnedKVList) -> Result<(), slog::Never> {
        let details = || {
            let mut details = KeyValueText(String::new());
            let _ = record.kv().serialize(record, &mut details);
            details.0
        };
        match record.level() {
            slog::Level::Critical | slog::Level::Error => {
                tracing::error!(target: "raft", details = details(), "{}", record.msg())
            }
            // The `log_lines` module logs a leader's stepping down, in the words of etcd.
            slog::Level::Warning if record.msg().to_string().starts_with("stepped down") => {}
            slog::Level::Warning => tracing::warn!(target: "raft", details = details(), "{}", record.msg()),
            // The `log_lines` module logs the same events in the words of etcd, so these are only for
            // debugging.
            slog::Level::Info => tracing::debug!(target: "raft", details = details(), "{}", record.msg()),
            // Lines at these levels print whole messages, with the keys and values in them.
            slog::Level::Debug | slog::Level::Trace => {}
        }
        Ok(())
    }
}

/// The key-value pairs of a record, as `key: value, key: value`.
struct KeyValueText(String);

impl slog::Serializer for KeyValueText {
    fn emit_arguments(&mut self, key: slog::Key, value: &fmt::Arguments<'_>) -> slog::Result {
        let gap = if self.0.is_empty() { "" } else { ", " };
        Ok(write!(self.0, "{gap}{key}: {value}")?)
    }
}
