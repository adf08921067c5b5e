//! The real disk, and the threads that work on it.

#![expect(clippy::disallowed_methods, reason = "the spool's driver")]

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use rustix::io::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Area, Disk, IoQueue, Job, Space, private};

/// The real [`Disk`]: one folder, such as `<data_dir>/spool-v1`.
///
/// Each format has a folder of its own, so a gateway that was rolled back can
/// spool beside what a newer one left, without touching it.
pub struct Folder {
    data_dir: PathBuf,
    area: Area,
    path: PathBuf,
    /// The data folder itself, which can be locked even when it is read-only.
    lock: Arc<Mutex<Option<File>>>,
    ancestors_are_synced: AtomicBool,
    was_opened: AtomicBool,
}

/// Adds the path to an error, and reports damaged flash as `InvalidData`.
fn at(path: &Path, error: &io::Error) -> io::Error {
    // What ext4 and F2FS answer for a bad block or a bad checksum.
    let is_damage =
        matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN));
    io::Error::new(
        if is_damage { io::ErrorKind::InvalidData } else { error.kind() },
        format!("{}: {error}", path.display()),
    )
}

impl Folder {
    pub fn new(data_dir: &Path, area: Area) -> Self {
        let (name, version) = area.format();
        Self {
            data_dir: data_dir.to_owned(),
            area,
            path: data_dir.join(format!("{name}-v{version}")),
            lock: Arc::default(),
            ancestors_are_synced: false.into(),
            was_opened: false.into(),
        }
    }

    /// Another folder under the same lock.
    pub fn beside(&self, area: Area) -> Self {
        Self { lock: self.lock.clone(), ..Self::new(&self.data_dir, area) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn exists(&self) -> bool {
        self.path.is_dir()
    }

    /// Makes the data folder and takes it. `ResourceBusy` if another process has it.
    pub fn lock(&self) -> io::Result<()> {
        let mut lock = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        if lock.is_some() && self.data_dir.is_dir() {
            return Ok(());
        }
        let folder =
            private::create_folder(&self.data_dir).and_then(|()| File::open(&self.data_dir));
        let folder = folder.map_err(|error| at(&self.data_dir, &error))?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let why =
                    format!("another ampgate is using the data folder {}", self.data_dir.display());
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
            }
            Err(TryLockError::Error(error)) => {
                log::warn!("cannot lock {}", at(&self.data_dir, &error))
            }
            Ok(()) => {}
        }
        *lock = Some(folder);
        Ok(())
    }

    fn make(&self) -> io::Result<()> {
        self.lock()?;
        self.ancestors_are_synced.store(false, Ordering::Relaxed);
        private::create_folder(&self.path).map_err(|error| at(&self.path, &error))
    }

    /// Closes what an older version left open to other users. The spool's folder is the only one that
    /// every gateway opens, so it sees to them all. The data folder may be shared, and keeps its mode.
    fn make_private(&self) {
        // This area has always been private, and it holds programs.
        if self.area != Area::Manage {
            private::restrict(&self.path);
        }
        if self.area == Area::Spool {
            for area in Area::ALL {
                private::restrict(&self.beside(area).path);
            }
        }
    }

    fn name_newer_formats(&self) {
        let (format, ours) = self.area.format();
        for entry in fs::read_dir(&self.data_dir).into_iter().flatten().flatten() {
            let version = entry.file_name().to_str().and_then(|name| {
                name.strip_prefix(format)?.strip_prefix("-v")?.parse::<u32>().ok()
            });
            if let Some(version) = version.filter(|&version| version > ours) {
                let path = entry.path();
                log::warn!(
                    "{} has the {format} format {version}, which is newer than this ampgate's {ours}; \
                     it is left untouched, for a newer ampgate to send",
                    path.display()
                );
            }
        }
    }

    fn with<T>(&self, name: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.path.join(name);
        action(&path).map_err(|error| at(&path, &error))
    }
}

impl Disk for Folder {
    fn open(&self) -> io::Result<Vec<(String, u64)>> {
        self.make()?;
        if !self.was_opened.swap(true, Ordering::Relaxed) {
            self.make_private();
            self.name_newer_formats();
        }
        self.with("", |path| {
            let mut files = Vec::new();
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                if let (Ok(name), Ok(metadata)) =
                    (entry.file_name().into_string(), entry.metadata())
                    && metadata.is_file()
                {
                    files.push((name, metadata.len()));
                }
            }
            Ok(files)
        })
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(name, |path| {
            let (file, mut filled) = (File::open(path)?, 0);
            while let count @ 1.. = file.read_at(&mut buffer[filled..], offset + filled as u64)? {
                filled += count;
            }
            Ok(filled)
        })
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.with(name, |path| {
            let file = match offset {
                0 => private::create_file(&self.path, path)?,
                _ => OpenOptions::new().write(true).open(path)?,
            };
            file.write_all_at(bytes, offset)
        })
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.with(name, |path| File::open(path)?.sync_data())
    }

    fn sync_folder(&self) -> io::Result<()> {
        self.with("", |path| File::open(path)?.sync_all())?;
        // We may have made them. One that cannot be opened or synced is not ours.
        if !self.ancestors_are_synced.swap(true, Ordering::Relaxed) {
            for folder in std::path::absolute(&self.data_dir)?.ancestors().take(3) {
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
            }
        }
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.with(name, |path| {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.with(to, |path| fs::rename(self.path.join(from), path))
    }

    /// Each append asks this first, so this is where a folder that was deleted comes back.
    fn space(&self) -> io::Result<Space> {
        let ask = || self.with("", |path| Ok(rustix::fs::statvfs(path)?));
        let stats = ask().or_else(|_| self.make().and_then(|()| ask()))?;
        let [free, total] =
            [stats.f_bavail, stats.f_blocks].map(|blocks| blocks.saturating_mul(stats.f_frsize));
        Ok(Space { free, total })
    }
}

/// The folder of each area.
#[derive(Clone)]
pub struct Folders([Arc<Folder>; Area::ALL.len()]);

impl Folders {
    pub fn of(&self, area: Area) -> Arc<Folder> {
        self.0[area as usize].clone()
    }
}

/// Runs jobs off the runtime's thread. [`Self::start`] begins one, and [`Self::done`] gives the results.
///
/// The queues that every message needs have threads of their own. The others borrow one from the
/// runtime, which ends it when it has been idle. The logic gives a queue one job at a time, so no
/// queue grows.
pub struct Workers<D> {
    pub folders: Folders,
    /// The threads of the first queues, in the order of [`IoQueue`].
    threads: Vec<mpsc::Sender<Job<D>>>,
    report: UnboundedSender<D>,
    done: UnboundedReceiver<D>,
}

impl<D: Send + 'static> Workers<D> {
    pub fn spawn(folder: &Folder) -> io::Result<Self> {
        let folders = Folders(Area::ALL.map(|area| Arc::new(folder.beside(area))));
        let (report, done) = unbounded_channel();
        let spawn = |queue: IoQueue| {
            let (sender, jobs) = mpsc::channel::<Job<D>>();
            let (folder, report) = (folders.of(queue.area()), report.clone());
            let work = move || jobs.into_iter().all(|job| report.send(job.run(&*folder)).is_ok());
            std::thread::Builder::new()
                .name(format!("spool-{queue:?}").to_lowercase())
                .spawn(work)
                .map(|_| sender)
        };
        let threads = [IoQueue::Append, IoQueue::Sync, IoQueue::Maintenance].into_iter().map(spawn);
        Ok(Self { threads: threads.collect::<io::Result<_>>()?, folders, report, done })
    }

    pub fn start(&self, job: Job<D>) {
        // Sending fails only once this struct has been dropped.
        if let Some(thread) = self.threads.get(job.queue as usize) {
            let _ = thread.send(job);
        } else {
            let (folder, report) = (self.folders.of(job.queue.area()), self.report.clone());
            tokio::task::spawn_blocking(move || report.send(job.run(&*folder)).is_ok());
        }
    }

    pub async fn done(&mut self) -> Option<D> {
        self.done.recv().await
    }
}
