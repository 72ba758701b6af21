//! A log file that is renamed to a backup when it is full. A line is never split between files. Backups are
//! named as etcd names them, so each program prunes the backups of the other.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use retcd_config::LogRotation;

const TIME_IN_NAME: &str = "%Y-%m-%dT%H-%M-%S%.3f";
const OWNER_ONLY: u32 = 0o600;

pub struct RotatingFile {
    path: PathBuf,
    rules: LogRotation,
    file: File,
    bytes: u64,
}

impl RotatingFile {
    pub fn open(path: &Path, rules: &LogRotation) -> io::Result<RotatingFile> {
        let path = std::path::absolute(path)?;
        if let Some(dir) = path.parent() {
            fs::create_dir_all(dir)?;
        }
        let file = append_to(&path, OWNER_ONLY)?;
        let opened = RotatingFile { bytes: file.metadata()?.len(), path, rules: rules.clone(), file };
        _ = opened.prune_and_compress_backups();
        Ok(opened)
    }

    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        if self.bytes > 0 && self.bytes + line.len() as u64 > self.rules.file_bytes_max {
            self.rotate()?;
            // A failure is ignored, since the next rotation tries again.
            _ = self.prune_and_compress_backups();
        }
        self.bytes += line.len() as u64;
        self.file.write_all(line)
    }

    fn rotate(&mut self) -> io::Result<()> {
        let backup = self.unused_backup_path().ok_or(io::ErrorKind::AlreadyExists)?;
        match fs::rename(&self.path, backup) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
            // If someone has removed the file, there is nothing to back up.
            _ => {}
        }
        self.file = append_to(&self.path, self.mode()?)?;
        self.bytes = 0;
        Ok(())
    }

    /// The backup's name for the current time, or for the first later millisecond whose name is free.
    fn unused_backup_path(&self) -> Option<PathBuf> {
        let (stem, extension) = self.name_parts();
        let times = std::iter::successors(Some(self.now()), |time| {
            time.checked_add(SignedDuration::from_millis(1)).ok()
        });
        let mut names = times.map(|time| {
            self.path.with_file_name(format!("{stem}{}{extension}", time.strftime(TIME_IN_NAME)))
        });
        names.find(|name| !name.exists() && !compressed(name).exists())
    }

    /// Removes the backups that are too old or too many, and compresses the others if the rules ask for it.
    fn prune_and_compress_backups(&self) -> io::Result<()> {
        let now = self.now();
        for (newer, (time, path)) in self.backups()?.into_iter().rev().enumerate() {
            let is_old = self
                .rules
                .age_max
                .is_some_and(|most| time < now && now.duration_since(time).unsigned_abs() > most);
            if is_old || self.rules.backups_max.is_some_and(|most| newer >= most) {
                fs::remove_file(path)?;
            } else if self.rules.compresses && path.extension().is_none_or(|extension| extension != "gz") {
                let mut encoder =
                    GzEncoder::new(append_to(&compressed(&path), self.mode()?)?, flate2::Compression::fast());
                io::copy(&mut File::open(&path)?, &mut encoder)?;
                encoder.finish()?.sync_all()?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Lists the backups, oldest first. A compressed file whose original still exists is incomplete, and is
    /// removed.
    fn backups(&self) -> io::Result<Vec<(DateTime, PathBuf)>> {
        let (stem, extension) = self.name_parts();
        let mut backups = Vec::new();
        let time_in = |name: &str| {
            let time =
                name.strip_suffix(".gz").unwrap_or(name).strip_prefix(&stem)?.strip_suffix(&extension)?;
            DateTime::strptime(TIME_IN_NAME, time).ok()
        };
        for entry in fs::read_dir(self.path.parent().unwrap_or(&self.path))? {
            let entry = entry?;
            if let Some(time) = entry.file_name().to_str().and_then(time_in) {
                backups.push((time, entry.path()));
            }
        }
        backups.sort();
        let mut kept: Vec<(DateTime, PathBuf)> = Vec::new();
        for (time, path) in backups {
            // A compressed file sorts directly after its original.
            let is_incomplete = kept.last().is_some_and(|(previous, _)| *previous == time);
            if is_incomplete {
                let removal = fs::remove_file(&path);
                if removal.is_ok() {
                    continue;
                }
            }
            kept.push((time, path));
        }
        Ok(kept)
    }

    /// What comes before and after the time in a backup's name.
    fn name_parts(&self) -> (String, String) {
        let extension =
            self.path.extension().map_or(String::new(), |extension| format!(".{}", extension.display()));
        (format!("{}-", self.path.file_stem().unwrap_or_default().display()), extension)
    }

    fn now(&self) -> DateTime {
        let zone = if self.rules.uses_local_time { TimeZone::system() } else { TimeZone::UTC };
        zone.to_datetime(Timestamp::now())
    }

    fn mode(&self) -> io::Result<u32> {
        Ok(self.file.metadata()?.permissions().mode() & 0o777)
    }
}

fn append_to(path: &Path, mode: u32) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(mode).open(path)
}

fn compressed(path: &Path) -> PathBuf {
    path.with_added_extension("gz")
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::time::Duration;

    use super::*;

    fn names(dir: &Path) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(dir)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    #[test]
    fn no_line_is_lost_or_split_by_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let rules = LogRotation { file_bytes_max: 10, compresses: true, ..LogRotation::default() };
        let mut file = RotatingFile::open(&dir.path().join("etcd.log"), &rules).unwrap();
        for n in 0..7 {
            file.write(format!("00{n}\n").as_bytes()).unwrap();
        }
        let read = |name: &String| {
            let file = File::open(dir.path().join(name)).unwrap();
            let mut text = String::new();
            let mut reader: Box<dyn Read> = if name == "etcd.log" {
                Box::new(file)
            } else {
                Box::new(flate2::read::GzDecoder::new(file))
            };
            reader.read_to_string(&mut text).map(|_| text).unwrap()
        };
        assert_eq!(
            Vec::from_iter(names(dir.path()).iter().map(read)),
            ["000\n001\n", "002\n003\n", "004\n005\n", "006\n"]
        );
    }

    #[test]
    fn only_its_own_old_or_surplus_backups_are_removed() {
        let dir = tempfile::tempdir().unwrap();
        let backup = |year| format!("etcd-{year}-01-02T03-04-05.678.log");
        for name in
            [backup(2001) + ".gz", backup(9001), backup(9002), backup(9002) + ".gz", "etcd-audit.log".into()]
        {
            fs::write(dir.path().join(name), "").unwrap();
        }
        let left_by = |rules| {
            RotatingFile::open(&dir.path().join("etcd.log"), &rules).map(|_| names(dir.path())).unwrap()
        };
        let a_day = LogRotation { age_max: Some(Duration::from_secs(86_400)), ..LogRotation::default() };
        assert_eq!(left_by(a_day), [&backup(9001), &backup(9002), "etcd-audit.log", "etcd.log"]);
        assert_eq!(
            left_by(LogRotation { backups_max: Some(1), ..LogRotation::default() }),
            [&backup(9002), "etcd-audit.log", "etcd.log"]
        );
    }
}
