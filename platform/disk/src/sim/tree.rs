//! The simulated directory tree. A name is durable only once its directory is synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use fastrand::Rng;

use super::content::FileContent;

pub(super) type InodeId = usize;
type Names = BTreeMap<String, InodeId>;

const ROOT: InodeId = 0;

#[derive(Clone, Debug)]
pub(super) struct DirTree {
    nodes: Vec<Inode>,
}

#[derive(Clone, Debug)]
pub(super) enum Inode {
    Dir(SimDir),
    File(FileContent),
}

#[derive(Clone, Debug, Default)]
pub(super) struct SimDir {
    /// The listing after each unsynced change; the durable one is not among them.
    unsynced: Vec<Names>,
    durable: Names,
}

impl SimDir {
    pub fn names(&self) -> &Names {
        self.unsynced.last().unwrap_or(&self.durable)
    }

    pub fn sync(&mut self) {
        self.settle(self.unsynced.len());
    }

    /// Makes the first `changes_kept` unsynced changes durable, and forgets the rest.
    fn settle(&mut self, changes_kept: usize) {
        self.unsynced.truncate(changes_kept);
        if let Some(names) = self.unsynced.pop() {
            self.durable = names;
        }
        self.unsynced.clear();
    }

    fn change(&mut self, edit: impl FnOnce(&mut Names)) {
        let mut names = self.names().clone();
        edit(&mut names);
        self.unsynced.push(names);
    }
}

impl DirTree {
    pub fn new() -> DirTree {
        DirTree { nodes: vec![Inode::Dir(SimDir::default())] }
    }

    pub fn find(&self, path: &Path) -> io::Result<InodeId> {
        let mut id = ROOT;
        for component in path.components() {
            let Component::Normal(name) = component else { continue };
            let Inode::Dir(dir) = &self.nodes[id] else { return Err(ErrorKind::NotADirectory.into()) };
            id = *dir.names().get(&*name.to_string_lossy()).ok_or(ErrorKind::NotFound)?;
        }
        Ok(id)
    }

    pub fn node(&self, id: InodeId) -> &Inode {
        &self.nodes[id]
    }

    pub fn dir(&mut self, path: &Path) -> io::Result<&mut SimDir> {
        let id = self.find(path)?;
        match &mut self.nodes[id] {
            Inode::Dir(dir) => Ok(dir),
            Inode::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    pub fn content(&mut self, id: InodeId) -> io::Result<&mut FileContent> {
        match &mut self.nodes[id] {
            Inode::File(content) => Ok(content),
            Inode::Dir(_) => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub fn create(&mut self, path: &Path, node: Inode) -> io::Result<InodeId> {
        if self.find(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let id = self.nodes.len();
        self.dir(crate::parent_dir(path))?.change(|names| {
            names.insert(name_of(path), id);
        });
        self.nodes.push(node);
        Ok(id)
    }

    pub fn unlink(&mut self, path: &Path) -> io::Result<()> {
        self.require_no_children(self.find(path)?)?;
        self.dir(crate::parent_dir(path))?.change(|names| {
            names.remove(&name_of(path));
        });
        Ok(())
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        if from.parent() != to.parent() {
            return Err(ErrorKind::CrossesDevices.into());
        }
        let id = self.find(from)?;
        if let Ok(replaced) = self.find(to) {
            self.require_no_children(replaced)?;
        }
        self.dir(crate::parent_dir(from))?.change(|names| {
            names.remove(&name_of(from));
            names.insert(name_of(to), id);
        });
        Ok(())
    }

    pub fn link(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        if from.parent() != to.parent() {
            return Err(ErrorKind::CrossesDevices.into());
        }
        let id = self.find(from)?;
        // This fails for a directory.
        self.content(id)?;
        if self.find(to).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.dir(crate::parent_dir(to))?.change(|names| {
            names.insert(name_of(to), id);
        });
        Ok(())
    }

    /// Simulates a power cut. Each directory keeps a prefix of its unsynced changes, whatever the others
    /// keep. Without `rng`, nothing unsynced survives.
    pub fn crash(&mut self, mut rng: Option<&mut Rng>) {
        for node in &mut self.nodes {
            match node {
                Inode::Dir(dir) => {
                    let changes_kept = match &mut rng {
                        Some(rng) => rng.usize(..=dir.unsynced.len()),
                        None => 0,
                    };
                    dir.settle(changes_kept);
                }
                Inode::File(content) => content.crash(rng.as_deref_mut()),
            }
        }
    }

    /// Every file that has a name.
    pub fn files(&self) -> Vec<(PathBuf, &FileContent)> {
        let mut files = Vec::new();
        let mut pending = vec![(PathBuf::from("/"), ROOT)];
        while let Some((path, id)) = pending.pop() {
            match &self.nodes[id] {
                Inode::Dir(dir) => {
                    pending.extend(dir.names().iter().map(|(name, &id)| (path.join(name), id)))
                }
                Inode::File(content) => files.push((path, content)),
            }
        }
        files
    }

    fn require_no_children(&self, id: InodeId) -> io::Result<()> {
        match &self.nodes[id] {
            Inode::Dir(dir) if !dir.names().is_empty() => Err(ErrorKind::DirectoryNotEmpty.into()),
            _ => Ok(()),
        }
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
