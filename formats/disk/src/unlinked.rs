//! Freeing a large file at once keeps the file system busy for long, and the log's syncs wait behind it.

use std::io;
use std::os::unix::fs::MetadataExt;

use crate::File;

/// A writable handle to a file that was removed or replaced, by which its space is given back in steps.
#[derive(Debug)]
pub struct Unlinked(pub Box<dyn File>);

impl Unlinked {
    /// Frees up to `bytes`, and says whether to come again. Dropping the handle frees the rest.
    ///
    /// It waits for whoever holds the file's `flock`, and leaves a file alone that still has a name.
    pub fn shrink(&self, bytes: u64) -> bool {
        match self.try_shrink(bytes) {
            Ok(left) => left > 0,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    fn try_shrink(&self, bytes: u64) -> io::Result<u64> {
        let file = self.0.os_file().ok_or(io::ErrorKind::Unsupported)?;
        if file.metadata()?.nlink() > 0 {
            return Ok(0);
        }
        fs2::FileExt::try_lock_exclusive(file)?;
        let left = file.metadata()?.len().saturating_sub(bytes);
        file.set_len(left)?;
        // Or the steps would add up in one commit of the file system's journal.
        file.sync_data()?;
        Ok(left)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{Access, Disk, Lock, OsDisk};

    #[test]
    fn only_a_file_with_no_name_and_no_user_shrinks() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link) = (dir.path().join("db"), dir.path().join("backup"));
        fs::write(&path, [7; 25]).unwrap();
        fs::hard_link(&path, &link).unwrap();
        let user = OsDisk.open(&path, Access::Read).unwrap();
        let unlinked = Unlinked(OsDisk.open(&path, Access::Write).unwrap());
        let step = || (unlinked.shrink(10), unlinked.0.size().unwrap());

        fs::remove_file(&path).unwrap();
        assert_eq!(step(), (false, 25));
        fs::remove_file(&link).unwrap();
        user.try_lock(Lock::Shared).unwrap();
        assert_eq!(step(), (true, 25));
        drop(user);
        assert_eq!([step(), step(), step()], [(true, 15), (true, 5), (false, 0)]);
    }
}
