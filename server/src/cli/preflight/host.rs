//! Checks the machine: the owners and permissions of the files, the free space, and the addresses to listen
//! on.

use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use retcd_config::MemberConfig;
use rustix::fs::{Access, AtFlags, CWD, accessat, statvfs};

use super::PreflightReport;
use crate::bootstrap;

const FILES: &str = "files";
const DISK: &str = "disk";

pub fn check(config: &MemberConfig, report: &mut PreflightReport) {
    let dir = bootstrap::data_dir(config);
    let segment_bytes = bootstrap::settings(config).wal_segment_bytes;
    let snaps = dir.snaps();
    let folders = [dir.root(), snaps.path(), dir.wal()];
    let mut used: Vec<PathBuf> = folders.iter().flat_map(|folder| nearest_existing(folder)).collect();
    for folder in &folders[1..] {
        used.extend(std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    }
    used.retain(|path| !path.ends_with("lost+found"));
    check_access(&used, dir.root(), report);
    check_log_files(config, report);

    // The log keeps one segment ready beside the one it fills. A defragmentation copies the db.
    let db_bytes = snaps.db_path().metadata().map_or(0, |db| db.len());
    check_space(dir.wal(), 2 * segment_bytes, report, PreflightReport::fail, "the log needs");
    check_space(
        snaps.path(),
        db_bytes + 2 * segment_bytes,
        report,
        PreflightReport::warn,
        "a defragmentation needs",
    );
    check_addresses(config, report);
}

fn check_log_files(config: &MemberConfig, report: &mut PreflightReport) {
    for file in config.log_outputs.iter().filter_map(|output| retcd_config::file_of(output)) {
        // A missing folder is created only if log rotation is on.
        let writable = match nearest_existing(file) {
            Some(place) if config.enable_log_rotation || is_at_or_just_above(&place, file) => {
                may_use(&place, Access::WRITE_OK)
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        if let Err(cause) = writable {
            report.fail(
                FILES,
                format_args!("cannot log to {}: {cause}; make its folder writable", file.display()),
            );
        }
    }
}

fn check_access(used: &[PathBuf], root: &Path, report: &mut PreflightReport) {
    let user = rustix::process::geteuid().as_raw();
    let denial = |path: &PathBuf| {
        // A missing file is no fault, since a running server may have removed it.
        let cause = may_use(path, Access::READ_OK | Access::WRITE_OK)
            .err()
            .filter(|cause| cause.kind() != io::ErrorKind::NotFound)?;
        Some(format!("user {user} cannot use {}: {cause}; run as its owner, or chown it", path.display()))
    };
    match used.iter().find_map(denial) {
        Some(denial) => report.fail(FILES, denial),
        None => report.pass(FILES, format_args!("user {user} can read and write {}", root.display())),
    }
    let Ok(found) = root.metadata() else { return };
    let owner = found.uid();
    if owner != user {
        let effect =
            "which may be unable to open the files that this one makes; run the check and retcd as that user";
        report.warn(FILES, format_args!("{} belongs to user {owner}, {effect}", root.display()));
    }
    if let Some(stray) = used.iter().find(|path| path.metadata().is_ok_and(|found| found.uid() != owner)) {
        report.warn(
            FILES,
            format_args!(
                "{} does not belong to user {owner} as the data dir does; chown it",
                stray.display()
            ),
        );
    }
    if found.mode() & 0o077 != 0 {
        report
            .warn(FILES, format_args!("other users have access to {}; run chmod 700 on it", root.display()));
    }
}

fn check_space(
    folder: &Path,
    bytes_needed: u64,
    report: &mut PreflightReport,
    report_shortage: fn(&mut PreflightReport, &str, String),
    purpose: &str,
) {
    let Some(stats) = nearest_existing(folder).and_then(|place| statvfs(place).ok()) else {
        return report.warn(DISK, format_args!("cannot tell the free space at {}", folder.display()));
    };
    let bytes_free = stats.f_bavail.saturating_mul(stats.f_frsize);
    let finding = format!(
        "{} MiB are free at {}; {purpose} {} MiB",
        bytes_free >> 20,
        folder.display(),
        bytes_needed >> 20
    );
    if bytes_free < bytes_needed {
        report_shortage(report, DISK, finding)
    } else {
        report.pass(DISK, finding)
    }
}

/// Checks that each listen address belongs to this machine. The ports are not tried, because the running
/// server holds them.
fn check_addresses(config: &MemberConfig, report: &mut PreflightReport) {
    for url in config.client_side_urls().chain(&config.listen_peer_urls).filter(|url| !url.is_unix()) {
        if let Ok(address) = url.host().parse::<IpAddr>()
            && !address.is_unspecified()
            && let Err(cause) = UdpSocket::bind((address, 0))
        {
            report.fail(
                "host",
                format_args!("cannot listen on {url}: {cause}; give an address of this machine"),
            );
        }
    }
}

/// The path itself if it exists, or else its nearest ancestor that does.
fn nearest_existing(path: &Path) -> Option<PathBuf> {
    std::path::absolute(path)
        .ok()?
        .ancestors()
        .find(|place| place.try_exists().unwrap_or(true))
        .map(Path::to_owned)
}

fn is_at_or_just_above(place: &Path, path: &Path) -> bool {
    std::path::absolute(path).is_ok_and(|path| path.ancestors().take(2).any(|near| near == place))
}

fn may_use(path: &Path, access: Access) -> io::Result<()> {
    Ok(accessat(CWD, path, access, AtFlags::EACCESS)?)
}
