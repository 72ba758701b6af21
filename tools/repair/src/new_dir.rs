//! Creates a data dir that appears whole or not at all. Its files are written under another name, and one
//! rename makes them the `member` folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_core::DataDir;
use retcd_disk::{Disk, parent_dir};

use crate::Result;

/// A data dir that is being written. Dropping it unfinished removes all that it has made.
pub struct NewDir {
    root: PathBuf,
    dir: DataDir,
    /// The dirs that were created, outermost first.
    made_dirs: Vec<PathBuf>,
    /// The dirs that were empty at first, so that all in them may be removed.
    filled_dirs: Vec<PathBuf>,
}

impl NewDir {
    /// What `member` is called until it is whole. No server looks there.
    pub const UNFINISHED: &str = "member.unfinished";
    /// The only entry in a freshly made file system. It is never removed.
    pub const LOST_AND_FOUND: &str = "lost+found";

    /// `root` and `wal_dir` must be absolute, and missing or empty.
    pub fn create(disk: Arc<dyn Disk>, root: &Path, wal_dir: Option<&Path>) -> Result<NewDir> {
        let unfinished = root.join(NewDir::UNFINISHED);
        let wal_dir = wal_dir.map(|dir| {
            dir.strip_prefix(root.join("member")).map_or(dir.to_owned(), |rest| unfinished.join(rest))
        });
        let dir = DataDir::of_member(disk, &unfinished, wal_dir.as_deref());
        let mut new = NewDir { root: root.to_owned(), dir, made_dirs: Vec::new(), filled_dirs: Vec::new() };
        new.make_dirs(root)?;
        // If two processes race, this fails for the second, before it could remove the work of the first.
        new.dir.disk().create_dir(&unfinished)?;
        new.made_dirs.push(unfinished.clone());
        new.filled_dirs.push(unfinished);
        for dir in [new.dir.snaps().path().to_owned(), new.dir.wal().to_owned()] {
            new.make_dirs(&dir)?;
            new.filled_dirs.push(dir);
        }
        Ok(new)
    }

    pub fn dir(&self) -> &DataDir {
        &self.dir
    }

    /// Renames the unfinished folder to `member`. The files must be synced already.
    pub fn finish(mut self) -> Result<()> {
        let disk = self.dir.disk();
        let member = self.root.join("member");
        disk.rename(&self.root.join(NewDir::UNFINISHED), &member)?;
        self.filled_dirs.push(member.clone());
        self.made_dirs.push(member);
        disk.sync_dir(&self.root)?;
        self.made_dirs.clear();
        self.filled_dirs.clear();
        Ok(())
    }

    fn make_dirs(&mut self, path: &Path) -> Result<()> {
        if self.dir.disk().stat(path)?.is_none() {
            self.make_dirs(parent_dir(path))?;
            self.dir.disk().create_dir(path)?;
            self.made_dirs.push(path.to_owned());
            self.dir.disk().sync_dir(parent_dir(path))?;
        }
        Ok(())
    }
}

impl Drop for NewDir {
    fn drop(&mut self) {
        // Errors are ignored here. The one that caused the drop is on its way to the user, and says more.
        let disk = &**self.dir.disk();
        for dir in &self.filled_dirs {
            remove_contents(disk, dir);
        }
        for dir in self.made_dirs.iter().rev() {
            let _ = disk.remove_dir(dir);
        }
    }
}

fn remove_contents(disk: &dyn Disk, dir: &Path) {
    for name in disk.list(dir).into_iter().flatten().filter(|name| name != NewDir::LOST_AND_FOUND) {
        let path = dir.join(name);
        // A symbolic link is removed as a file, and so is never followed.
        if disk.remove_file(&path).is_err() {
            remove_contents(disk, &path);
            _ = disk.remove_dir(&path);
        }
    }
}
