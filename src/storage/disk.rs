//! All that the gateway asks of a disk, and the jobs that do the asking.

use std::io;

/// One flat folder. Nothing is on the flash until it has been synced: a file's bytes by
/// [`Disk::sync`], and its existence or absence by [`Disk::sync_folder`].
pub trait Disk {
    /// Makes and locks the folder if need be, and gives each file's name and size.
    fn open(&self) -> io::Result<Vec<(String, u64)>>;

    /// Fills `buffer`, or as much of it as the file has. Flash that cannot be read is `InvalidData`.
    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;

    /// Only a write at the offset 0 creates the file.
    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn sync(&self, name: &str) -> io::Result<()>;

    fn sync_folder(&self) -> io::Result<()>;

    fn remove(&self, name: &str) -> io::Result<()>;

    /// Replaces `to` with `from`. A power cut leaves the change whole or undone.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    fn space(&self) -> io::Result<Space>;
}

/// The size of the file system and its free room, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// Where a job runs. Each queue does one job at a time, and none waits behind another. The first
/// three keep a thread each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoQueue {
    /// Writing new messages to the spool.
    Append,
    /// Syncing the spool, which can take seconds on flash.
    Sync,
    /// Recovery, reading the backlog, and removing what is done with.
    Maintenance,
    /// Reading the spool for the other consumers.
    Fetch,
    /// The consumers' journal and the dead letters.
    Consumers,
    /// Leases and the audit trail.
    Control,
    /// The count of the uplink's bytes.
    Budget,
}

impl IoQueue {
    pub fn area(self) -> Area {
        match self {
            Self::Append | Self::Sync | Self::Maintenance | Self::Fetch => Area::Spool,
            Self::Consumers => Area::Consumers,
            Self::Control => Area::Control,
            Self::Budget => Area::Budget,
        }
    }
}

/// A stored format. Each has a folder of its own in the data folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Spool,
    Consumers,
    Control,
    /// Copies of messages that another gateway is to deliver.
    Held,
    HomeAssistant,
    /// The local endpoint's queues and retained messages.
    Local,
    /// The Raft journal of the subscription store.
    Site,
    /// The count of the uplink's bytes.
    Budget,
    /// The jobs, and the files that they have brought. It is opened only where there is `[manage]`.
    Manage,
    /// The state of `ampgate sub`. It is no part of a gateway's data folder.
    Receiver,
}

impl Area {
    /// The areas that the workers use. Each stands at the place that its variant has.
    pub const ALL: [Self; 8] = [
        Self::Spool,
        Self::Consumers,
        Self::Control,
        Self::Held,
        Self::HomeAssistant,
        Self::Local,
        Self::Site,
        Self::Budget,
    ];

    /// The folder is `<name>-v<version>`. Any change that an older binary would misread needs the
    /// next version, and a migration from this one.
    pub fn format(self) -> (&'static str, u32) {
        match self {
            Self::Spool => ("spool", 1),
            Self::Consumers => ("consumers", 1),
            Self::Control => ("control", 1),
            Self::Held => ("held", 1),
            Self::HomeAssistant => ("home-assistant", 1),
            Self::Receiver => ("receiver", 1),
            Self::Local => ("local", 1),
            Self::Site => ("site", 1),
            Self::Budget => ("budget", 1),
            Self::Manage => ("manage", 1),
        }
    }
}

/// Work for a disk. It owns all that it needs, and yields a `D` for the logic that made it.
pub struct Job<D> {
    pub queue: IoQueue,
    work: Work<D>,
}

type Work<D> = Box<dyn FnOnce(&dyn Disk) -> D + Send>;

impl<D> Job<D> {
    pub fn new<T: Into<D>>(
        queue: IoQueue,
        work: impl FnOnce(&dyn Disk) -> T + Send + 'static,
    ) -> Self {
        Self { queue, work: Box::new(|disk| work(disk).into()) }
    }

    pub fn run(self, disk: &dyn Disk) -> D {
        (self.work)(disk)
    }
}

/// Whether a write failed for want of room: on the file system, in a quota or under `ulimit -f`.
pub fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Treats a missing file as a success, as a sync or a removal should.
pub fn unless_gone<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
    })
}

/// Reads each page that cannot be read as zeros, so that the rest of its file is still of use.
pub struct ZeroFillDisk<'a>(pub &'a dyn Disk);

impl Disk for ZeroFillDisk<'_> {
    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let at = offset + filled as u64;
            let end =
                buffer.len().min(filled + (super::PAGE_BYTES - at % super::PAGE_BYTES) as usize);
            match self.0.read(name, at, &mut buffer[filled..end]) {
                Ok(count) if filled + count < end => return Ok(filled + count),
                Ok(_) => {}
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied
                    ) =>
                {
                    buffer[filled..end].fill(0)
                }
                Err(error) => return Err(error),
            }
            filled = end;
        }
        Ok(filled)
    }

    fn open(&self) -> io::Result<Vec<(String, u64)>> {
        self.0.open()
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(name, offset, bytes)
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.0.sync(name)
    }

    fn sync_folder(&self) -> io::Result<()> {
        self.0.sync_folder()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }

    fn space(&self) -> io::Result<Space> {
        self.0.space()
    }
}

/// A disk that accepts every write and keeps nothing.
pub struct NoDisk;

impl Disk for NoDisk {
    fn open(&self) -> io::Result<Vec<(String, u64)>> {
        Ok(Vec::new())
    }

    fn read(&self, _: &str, _: u64, _: &mut [u8]) -> io::Result<usize> {
        Ok(0)
    }

    fn write(&self, _: &str, _: u64, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn sync_folder(&self) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        Ok(Space { free: u64::MAX, total: u64::MAX })
    }
}

/// Reads a whole file, but stops soon after `limit` bytes. A file that is gone reads as empty.
pub fn read_all(disk: &dyn Disk, file: &str, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let had = bytes.len();
        bytes.resize(had + had.max(4096), 0);
        let filled = had + unless_gone(disk.read(file, had as u64, &mut bytes[had..]))?;
        if filled < bytes.len() || filled > limit {
            bytes.truncate(filled);
            return Ok(bytes);
        }
    }
}
