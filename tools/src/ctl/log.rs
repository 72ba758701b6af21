//! Shows the client's warnings, and with `--debug` its other events, on standard error.

use std::fmt::{Debug, Write};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::failure::warn;

/// A subscriber that prints retcd's events up to this level.
struct StderrSubscriber(Level);

pub(super) fn install(debug: bool) {
    _ = tracing::subscriber::set_global_default(StderrSubscriber(if debug {
        Level::DEBUG
    } else {
        Level::WARN
    }));
}

impl Subscriber for StderrSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0 && metadata.target().starts_with("retcd")
    }

    fn event(&self, event: &Event<'_>) {
        let mut line =
            String::from(if *event.metadata().level() <= Level::WARN { "Warning:" } else { "Debug:" });
        event.record(&mut |field: &Field, value: &dyn Debug| {
            // Writing to a string cannot fail.
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        warn(line);
    }

    // No span is ever enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
