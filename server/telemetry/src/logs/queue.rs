//! The bounded queue of lines for one output, and the thread that writes them. Adding a line never waits for
//! the output. When the queue is full, lines are dropped and counted, and the count is logged once the output
//! works again.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::line::{LogFormat, LogLevel, LogLine, LogRecord};
use super::output::LogOutput;

const WAITING_BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub struct LogQueue {
    state: Mutex<PendingLines>,
    changed: Condvar,
}

#[derive(Default)]
struct PendingLines {
    lines: Vec<LogLine>,
    /// The size of `lines`, plus that of the lines which are being written.
    bytes: usize,
    dropped: u64,
}

impl LogQueue {
    /// Starts the output's thread, which lasts as long as the process.
    pub fn start(output: LogOutput, format: LogFormat) -> io::Result<Arc<LogQueue>> {
        let queue = Arc::new(LogQueue::default());
        let served = Arc::clone(&queue);
        std::thread::Builder::new().name("log".into()).spawn(move || served.serve(output, format))?;
        Ok(queue)
    }

    pub fn push(&self, line: LogLine) {
        let mut state = self.state.lock();
        // A panic or a fatal error is never dropped: it comes only once, and explains why the process ends.
        if state.bytes >= WAITING_BYTES_MAX && line.level < LogLevel::Panic {
            state.dropped += 1;
            return;
        }
        state.bytes += line.text.len();
        state.lines.push(line);
        self.changed.notify_all();
    }

    pub fn flush(&self, deadline: Instant) {
        self.changed.wait_while_until(&mut self.state.lock(), |state| state.bytes > 0, deadline);
    }

    fn serve(&self, mut output: LogOutput, format: LogFormat) {
        let mut lost: u64 = 0;
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            let lines = std::mem::take(&mut state.lines);
            drop(state);

            for line in &lines {
                if output.write(line).is_err() {
                    lost += 1;
                }
            }
            lost += std::mem::take(&mut self.state.lock().dropped);
            if lost > 0 {
                let message = format!("lost {lost} log lines while this output was slow or failing");
                let notice = LogRecord::new(LogLevel::Warn, message).line(format);
                if output.write(&notice).is_ok() {
                    lost = 0;
                }
            }
            self.state.lock().bytes -= lines.iter().map(|line| line.text.len()).sum::<usize>();
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_output_loses_lines_and_then_says_how_many() {
        let (reader, writer) = io::pipe().unwrap();
        let queue = LogQueue::start(LogOutput::Stream(Box::new(writer)), LogFormat::Console).unwrap();
        let sent = 2 * WAITING_BYTES_MAX / 1000;
        for _ in 0..sent {
            queue.push(LogLine { level: LogLevel::Info, text: "x".repeat(999) + "\n" });
        }
        queue.push(LogLine { level: LogLevel::Fatal, text: "the end\n".into() });

        let mut arrived = 0;
        let mut lost = 0;
        let mut lines = BufReader::new(reader).lines();
        while arrived + lost <= sent {
            match lines.next().unwrap().unwrap().split_once("lost ") {
                Some((_, notice)) => lost += notice.split(' ').next().unwrap().parse::<usize>().unwrap(),
                None => arrived += 1,
            }
        }
        assert!(lost > sent / 3 && arrived + lost == sent + 1, "{arrived} arrived and {lost} were lost");
    }
}
