//! The spool's folder, for a reader that is not the gateway.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::storage::workers::Folder;
use crate::storage::{Area, Disk, Space, ZeroFillDisk, private};

/// An empty file in the data folder of a gateway whose messages may bring their own times.
const OWN_TIMES: &str = "own-times-v1";

/// Tells later readers that a segment may hold messages of any time.
pub fn note_own_times(data_dir: &Path) -> io::Result<()> {
    private::create_folder(data_dir)?;
    private::create_file(data_dir, &data_dir.join(OWN_TIMES)).map(drop)
}

/// A [`Disk`] that makes, changes, syncs and locks nothing, so a gateway may be running on it.
pub struct ReadOnlySpool {
    path: PathBuf,
    folder: Folder,
}

impl ReadOnlySpool {
    pub fn new(data_dir: &Path) -> Self {
        let (name, version) = Area::Spool.format();
        let path = data_dir.join(format!("{name}-v{version}"));
        Self { path, folder: Folder::new(data_dir, Area::Spool) }
    }

    /// Whether this gateway has ever held a copy of a shared device's message, or read a program.
    pub fn has_late_messages(&self) -> bool {
        self.folder.beside(Area::Held).exists() || self.path.with_file_name(OWN_TIMES).exists()
    }

    fn explain(&self, error: &io::Error) -> io::Error {
        let hint = match error.kind() {
            io::ErrorKind::NotFound => "; no gateway has run with this data folder",
            io::ErrorKind::PermissionDenied => "; run this as the gateway's user or as root",
            _ => "",
        };
        io::Error::new(error.kind(), format!("{}: {error}{hint}", self.path.display()))
    }
}

fn refuse<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl Disk for ReadOnlySpool {
    fn open(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.path).map_err(|error| self.explain(&error))? {
            let entry = entry.map_err(|error| self.explain(&error))?;
            match (entry.file_name().into_string(), entry.metadata()) {
                (Ok(name), Ok(metadata)) if metadata.is_file() => {
                    files.push((name, metadata.len()))
                }
                (_, Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                    return Err(self.explain(&error));
                }
                _ => {}
            }
        }
        Ok(files)
    }

    /// A page of flash that cannot be read costs only the blocks on it.
    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        match self.folder.read(name, offset, buffer) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                ZeroFillDisk(&self.folder).read(name, offset, buffer)
            }
            outcome => outcome,
        }
    }

    fn write(&self, _: &str, _: u64, _: &[u8]) -> io::Result<()> {
        refuse()
    }

    fn sync(&self, _: &str) -> io::Result<()> {
        refuse()
    }

    fn sync_folder(&self) -> io::Result<()> {
        refuse()
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        refuse()
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        refuse()
    }

    fn space(&self) -> io::Result<Space> {
        self.folder.space()
    }
}
