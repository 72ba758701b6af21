//! Why a member serves no clients, and the file that keeps a fence for divergence through a restart.

use std::fmt;
use std::path::PathBuf;

use retcd_disk::{Access, DiskError};

use crate::{DataDir, FatalError};

const DETAIL_BYTES_MAX: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    pub cause: FenceCause,
    /// What was found, for the operator.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FenceCause {
    /// Entries cannot be applied, because of damage in the db.
    Damage,
    /// A majority of the voters hold other data than this member does.
    Divergence,
}

impl Fence {
    /// The fence for divergence that a member has left in its files, if any. This changes nothing.
    pub fn standing_in(dir: &DataDir) -> Result<Option<Fence>, FatalError> {
        Ok(FenceFile(dir).read()?)
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            FenceCause::Damage => write!(f, "its db is damaged: {}", self.detail),
            FenceCause::Divergence => write!(f, "its data differs from the majority's: {}", self.detail),
        }
    }
}

/// Damage is found again at a start, but a divergence leaves no trace in the db, so it is recorded here. The
/// file's existence is the fence, and its text is only the detail. So no damage to it can lift the fence.
pub(crate) struct FenceFile<'a>(pub &'a DataDir);

impl FenceFile<'_> {
    pub fn read(&self) -> Result<Option<Fence>, DiskError> {
        if !self.exists()? {
            return Ok(None);
        }
        let mut text = vec![0; DETAIL_BYTES_MAX];
        let file = self.0.disk().open(&self.path(), Access::Read)?;
        let len = file.read_at(&mut text, 0)?;
        let detail = String::from_utf8_lossy(&text[..len]).replace(char::is_control, " ");
        Ok(Some(Fence { cause: FenceCause::Divergence, detail }))
    }

    pub fn write(&self, detail: &str) -> Result<(), DiskError> {
        let disk = self.0.disk();
        disk.create_dir_all(&self.0.own_dir())?;
        let file = disk.open(&self.path(), Access::Create)?;
        file.set_size(0)?;
        file.write_all_at(detail.as_bytes(), 0)?;
        file.sync_data()?;
        disk.sync_dir(&self.0.own_dir())
    }

    pub fn remove(&self) -> Result<(), DiskError> {
        if !self.exists()? {
            return Ok(());
        }
        self.0.disk().remove_file(&self.path())?;
        self.0.disk().sync_dir(&self.0.own_dir())
    }

    fn exists(&self) -> Result<bool, DiskError> {
        let disk = self.0.disk();
        // Whatever has taken the place of our folder, it must not keep the member from starting.
        if disk.stat(&self.0.own_dir())? != Some(retcd_disk::Stat::Dir) {
            return Ok(false);
        }
        Ok(matches!(disk.stat(&self.path())?, Some(retcd_disk::Stat::File { .. })))
    }

    fn path(&self) -> PathBuf {
        self.0.own_dir().join("fence")
    }
}
