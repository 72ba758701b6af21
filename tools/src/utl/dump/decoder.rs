//! Runs the program given with `--stream-decoder`, which decodes the data of entries. As with etcd-dump-logs,
//! it reads a line of hex for each entry, and answers with a line `STATUS|TEXT`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::value::Record;
use crate::{Exit, Failure, Result};

const ANSWER_BYTES_MAX: u64 = 64 << 20;

pub(super) struct ExternalDecoder {
    program: PathBuf,
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl ExternalDecoder {
    pub fn start(program: &Path) -> Result<ExternalDecoder> {
        let started = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = started.map_err(|cause| failed(program, &cause))?;
        let answers = BufReader::new(process.stdout.take().expect("it is piped"));
        Ok(ExternalDecoder { program: program.to_owned(), process, answers })
    }

    pub fn decode(&mut self, data: &[u8]) -> Result<Record> {
        let mut questions = self.process.stdin.as_ref().expect("it is piped");
        let mut answer = Vec::new();
        // The program may begin to answer a long line before it has read all of it. So the line is written
        // from another thread, or both sides could block on a full pipe.
        let exchanged = std::thread::scope(|scope| {
            scope.spawn(move || writeln!(questions, "{}", hex::encode(data)));
            (&mut self.answers).take(ANSWER_BYTES_MAX).read_until(b'\n', &mut answer)
        });
        exchanged.map_err(|cause| failed(&self.program, &cause))?;
        let answer = String::from_utf8_lossy(&answer);
        let (status, text) =
            answer.strip_suffix('\n').and_then(|line| line.split_once('|')).ok_or_else(|| {
                failed(&self.program, &io::Error::other("it must answer each line with one like STATUS|TEXT"))
            })?;
        Ok(Record::default().with("decoder_status", status).with("decoded_data", text))
    }
}

impl Drop for ExternalDecoder {
    /// `wait` closes the program's standard input, which tells it to end.
    fn drop(&mut self) {
        _ = self.process.wait();
    }
}

fn failed(program: &Path, cause: &io::Error) -> Failure {
    Exit::Error.because(format_args!("--stream-decoder {}: {cause}", program.display()))
}
