//! The process's log, a `tracing` subscriber that writes lines in etcd's formats.
//!
//! The thread that logs only formats a line and queues it. Each output has a thread of its own. An output
//! that stalls loses lines, and later reports how many; it never holds up Raft.
//!
//! ```
//! let dir = tempfile::tempdir()?;
//! let mut config = retcd_config::MemberConfig::default();
//! config.log_outputs = vec![format!("{}/retcd.log", dir.path().display())];
//! let log = retcd_telemetry::logs::ProcessLog::open(&config)?;
//! tracing::subscriber::with_default(log.clone(), || tracing::warn!(member = 7, "slow disk"));
//! log.flush();
//! let line = std::fs::read_to_string(&config.log_outputs[0])?;
//! assert!(line.starts_with(r#"{"level":"warn","ts":"#) && line.ends_with("\"msg\":\"slow disk\",\"member\":7}\n"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod budget;
mod line;
mod member_names;
mod output;
mod queue;
mod rotation;

use std::sync::Arc;
use std::time::{Duration, Instant};

use retcd_config::MemberConfig;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use self::budget::RateLimiter;
use self::line::{LogFormat, LogLevel, LogRecord};
pub use self::member_names::name_member;
use self::output::LogOutput;
use self::queue::LogQueue;

/// The target of an error that is to be logged at `fatal`.
pub const FATAL: &str = "retcd::fatal";

const FLUSH_TIME_MAX: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct ProcessLog {
    min_level: LogLevel,
    format: LogFormat,
    queues: Vec<Arc<LogQueue>>,
    rate_limiter: Arc<RateLimiter>,
}

impl ProcessLog {
    /// Opens every output of `--log-outputs`. The error names the one that cannot be opened.
    pub fn open(config: &MemberConfig) -> Result<ProcessLog, String> {
        let format = if config.log_format == "console" { LogFormat::Console } else { LogFormat::Json };
        let rotation = config.log_rotation()?;
        let mut queues = Vec::new();
        for name in &config.log_outputs {
            let explain = |cause: std::io::Error| {
                format!("cannot log to {name}: {cause}; make its folder writable, or change --log-outputs")
            };
            let output = LogOutput::open(name, rotation.as_ref()).map_err(explain)?;
            queues.push(LogQueue::start(output, format).map_err(explain)?);
        }
        Ok(ProcessLog {
            min_level: LogLevel::named(&config.log_level),
            format,
            queues,
            rate_limiter: Arc::default(),
        })
    }

    /// Makes this the log of every thread, and logs panics to it.
    pub fn install(&self) {
        _ = tracing::subscriber::set_global_default(self.clone());
        let log = self.clone();
        let print_backtrace = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let cause = panic.payload_as_str().unwrap_or("no cause given");
            let mut entry = LogRecord::new(LogLevel::Panic, format!("retcd has a bug: {cause}"));
            if let Some(location) = panic.location() {
                entry.caller = (location.file(), location.line());
            }
            log.write(&entry);
            log.flush();
            print_backtrace(panic);
        }));
    }

    /// Logs how many lines of each statement the rate limit has suppressed. Otherwise only the statement's
    /// next line would report that.
    pub fn report_suppressed(&self) {
        for (statement, count) in self.rate_limiter.take_suppressed() {
            let mut entry =
                LogRecord::new(LogLevel::Warn, "left out lines of a kind that came too fast".to_owned());
            entry.caller = statement.file().zip(statement.line()).unwrap_or(entry.caller);
            entry.add("suppressed-lines", count);
            self.write(&entry);
        }
    }

    /// Waits until all queued lines are written, for at most two seconds.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIME_MAX;
        for queue in &self.queues {
            queue.flush(deadline);
        }
    }

    /// Queues a line for every output, and returns its size in bytes.
    fn write(&self, entry: &LogRecord<'_>) -> usize {
        let line = entry.line(self.format);
        for queue in &self.queues {
            queue.push(line.clone());
        }
        line.text.len()
    }
}

impl Subscriber for ProcessLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Other libraries are logged only from `warn` up. At lower levels they log the data that they handle,
        // including tokens.
        let is_ours = metadata.target().starts_with("retcd") || metadata.target() == "raft";
        // hickory repeats its remarks on the hosts file at every lookup, and a failed lookup is logged by its caller.
        if metadata.target().starts_with("hickory") {
            return false;
        }
        let min_level = if is_ours { self.min_level } else { self.min_level.max(LogLevel::Warn) };
        metadata.is_event()
            && *metadata.level() != tracing::Level::TRACE
            && LogLevel::of(metadata) >= min_level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if self.min_level == LogLevel::Debug { LevelFilter::DEBUG } else { LevelFilter::INFO })
    }

    fn event(&self, event: &Event<'_>) {
        // The rate limit does not apply at the debug level, where every line is wanted.
        if self.min_level == LogLevel::Debug {
            self.write(&LogRecord::of(event));
            return;
        }
        let Some(suppressed) = self.rate_limiter.admit(event.metadata(), Instant::now()) else { return };
        let mut entry = LogRecord::of(event);
        if suppressed > 0 {
            entry.add("suppressed-lines", suppressed);
        }
        let bytes = self.write(&entry);
        self.rate_limiter.charge(&event.metadata().callsite(), bytes);
    }

    // No span is enabled, so the rest is never called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
