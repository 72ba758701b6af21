//! The destinations that `--log-outputs` can name: stdout, stderr, a file with or without rotation, and
//! systemd's journal.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use retcd_config::{LogRotation, file_of};

use super::line::{LogLevel, LogLine};
use super::rotation::RotatingFile;

const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

pub enum LogOutput {
    Stream(Box<dyn Write + Send>),
    Rotating(RotatingFile),
    Journal(UnixDatagram, PathBuf),
}

impl LogOutput {
    pub fn open(name: &str, rotation: Option<&LogRotation>) -> io::Result<LogOutput> {
        Ok(match (file_of(name), rotation) {
            (Some(path), Some(rules)) => LogOutput::Rotating(RotatingFile::open(path, rules)?),
            (Some(path), None) => {
                LogOutput::Stream(Box::new(OpenOptions::new().append(true).create(true).open(path)?))
            }
            _ if name == "systemd/journal" => {
                LogOutput::Journal(UnixDatagram::unbound()?, JOURNAL_SOCKET.into())
            }
            _ if name == "stdout" => LogOutput::Stream(Box::new(io::stdout())),
            _ => LogOutput::Stream(Box::new(io::stderr())),
        })
    }

    pub fn write(&mut self, line: &LogLine) -> io::Result<()> {
        let bytes = line.text.as_bytes();
        match self {
            LogOutput::Stream(stream) => stream.write_all(bytes),
            LogOutput::Rotating(file) => file.write(bytes),
            LogOutput::Journal(socket, path) => match socket.send_to(journal_entry(line).as_bytes(), path) {
                Ok(_) => Ok(()),
                // If the journal cannot be reached, the line goes to stderr so that it is not lost.
                Err(_) => io::stderr().write_all(bytes),
            },
        }
    }
}

fn journal_entry(line: &LogLine) -> String {
    let priority = match line.level {
        LogLevel::Debug => 7,
        LogLevel::Info => 6,
        LogLevel::Warn => 4,
        LogLevel::Error => 3,
        LogLevel::Panic | LogLevel::Fatal => 2,
    };
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = program.file_name().unwrap_or_default().display();
    format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER={program}\nMESSAGE={}", line.text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_journal_gets_a_datagram_with_a_priority() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("journal");
        let journal = UnixDatagram::bind(&path).unwrap();
        let line = LogLine { level: LogLevel::Warn, text: "{}\n".into() };
        LogOutput::Journal(UnixDatagram::unbound().unwrap(), path).write(&line).unwrap();
        let mut entry = [0; 200];
        let len = journal.recv(&mut entry).unwrap();
        assert!(
            entry.starts_with(b"PRIORITY=4\nSYSLOG_IDENTIFIER=retcd")
                && entry[..len].ends_with(b"\nMESSAGE={}\n")
        );
    }
}
