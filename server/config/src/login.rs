//! Reads `--root-login-file`, which holds one line: `NAME:PASSWORD`. No error shows any of its content.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::MemberConfig;
use crate::validate::require;

const FILE_BYTES_MAX: u64 = 4096;

/// The user as whom a member calls the other members. It has no `Debug`, so that it cannot reach a log.
pub struct RootLogin {
    pub name: String,
    pub password: String,
}

impl MemberConfig {
    /// Reads the login from its file, anew at each call. It is `None` without `--root-login-file`.
    pub fn root_login(&self) -> Result<Option<RootLogin>, String> {
        let Some(path) = &self.root_login_file else { return Ok(None) };
        let bytes = read(path).map_err(|cause| {
            format!("cannot read --root-login-file {path:?}: {cause}; check the path and its owner")
        })?;
        let login = parse(&bytes).map_err(|fault| {
            format!("--root-login-file {path:?} {fault}; it must hold one line, NAME:PASSWORD")
        })?;
        Ok(Some(login))
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe can wait for ever, and a pipe cannot be read a second time.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The text is UTF-8, or UTF-16 with a byte order mark. Blank lines are skipped. The password is all that
/// follows the first colon, including any spaces.
fn parse(bytes: &[u8]) -> Result<RootLogin, String> {
    require!(bytes.len() as u64 <= FILE_BYTES_MAX, "is larger than {FILE_BYTES_MAX} bytes");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    require!(!is_malformed && !text.contains('\0'), "is not UTF-8 text");
    let mut lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
    let line = lines.next().ok_or("is empty")?;
    require!(lines.next().is_none(), "has more than one line");
    let (name, password) = line.split_once(':').ok_or("has no colon")?;
    let name = name.trim();
    require!(!name.is_empty(), "has no name before its colon");
    require!(!password.is_empty(), "has no password after its colon");
    Ok(RootLogin { name: name.to_owned(), password: password.to_owned() })
}
