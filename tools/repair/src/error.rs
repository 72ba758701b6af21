//! The errors that end a check or a repair. Damage that can be described is not an error, but a
//! [`Finding`](crate::Finding).

use retcd_core::FatalError;
use retcd_mvcc::StoreFault;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    FatalError(#[from] FatalError),
    /// What was asked cannot be done with these files.
    #[error("{0}")]
    Impossible(String),
}

impl Error {
    /// Whether a file could not be read at all, which says nothing of what it holds.
    pub(crate) fn is_of_disk(&self) -> bool {
        use retcd_bolt::Error as Bolt;
        matches!(
            self,
            Error::FatalError(
                FatalError::Disk(_)
                    | FatalError::Wal(retcd_wal::Error::Disk(_))
                    | FatalError::Snap(retcd_snap::Error::Disk(_) | retcd_snap::Error::Db(Bolt::Disk(_)))
                    | FatalError::Store(StoreFault::Disk(_) | StoreFault::Db(Bolt::Disk(_)))
            )
        )
    }
}

macro_rules! impl_from_via_fatal_error {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(cause: $error) -> Error {
                Error::FatalError(cause.into())
            }
        }
    )*};
}
impl_from_via_fatal_error!(StoreFault, retcd_disk::DiskError, retcd_snap::Error, retcd_wal::Error);

impl From<retcd_bolt::Error> for Error {
    fn from(cause: retcd_bolt::Error) -> Error {
        StoreFault::from(cause).into()
    }
}
