//! A disk in memory that fails as flash does: at a power cut, each sector and each change to the
//! folder that was not synced is kept or lost on its own, and any step can fail or be the last.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io;

use super::{Disk, Space};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Default)]
struct File {
    cached: Vec<u8>,
    flash: Vec<u8>,
    /// The lowest offset written since the last sync.
    dirty_from: Option<usize>,
}

/// A fault that a test injects at one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    /// That step fails.
    Error,
    /// The process ends in that step, so no later one happens.
    Halt,
}

/// The simulated disk's files, its counters, and the faults that a test has set.
#[derive(Default)]
pub struct State {
    /// The files, by their inode numbers.
    files: BTreeMap<u64, File>,
    folder: BTreeMap<String, u64>,
    folder_on_flash: BTreeMap<String, u64>,
    /// The old and new names of the files that were renamed since the folder was synced.
    renames: Vec<(String, String)>,
    pub steps: u64,
    pub syncs: u64,
    pub written_bytes: u64,
    /// The fault to inject, and at which step.
    pub mishap: Option<(u64, Mishap)>,
    pub has_halted: bool,
    /// Every change fails with this. A full disk still removes files and makes empty ones.
    pub refuses_changes: Option<io::ErrorKind>,
    /// Reading this offset of any segment fails, for good.
    pub bad_offset: Option<u64>,
    /// Files that belong to another user.
    pub unreadable: Vec<String>,
    /// The size of the file system, if it matters, and what other programs take of it.
    pub size: Option<(u64, u64)>,
}

/// A [`Disk`] for tests. Each call is one step, at which [`Self::state`] can inject a fault.
#[derive(Default)]
pub struct SimulatedDisk(RefCell<State>);

impl SimulatedDisk {
    pub fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }

    pub fn sizes(&self) -> Vec<(String, u64)> {
        let state = self.state();
        state
            .folder
            .iter()
            .map(|(name, inode)| (name.clone(), state.files[inode].cached.len() as u64))
            .collect()
    }

    /// Changes a file behind the gateway's back.
    pub fn tamper(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let mut state = self.state();
        let file = state.file(name).unwrap();
        change(&mut file.cached);
        file.flash.clone_from(&file.cached);
    }

    pub fn cut_power(&self, random: &mut fastrand::Rng) {
        let state = &mut *self.state();
        // Some cuts lose all that they can, some next to nothing.
        let luck = [0.0, 0.5, 0.5, 0.9][random.usize(..4)];
        let names: std::collections::BTreeSet<String> =
            state.folder.keys().chain(state.folder_on_flash.keys()).cloned().collect();
        let mut kept: Vec<String> = names.into_iter().filter(|_| random.f64() < luck).collect();
        // Both names of a renamed file change, or neither does.
        for (from, to) in state.renames.drain(..) {
            kept.retain(|name| *name != from);
            if kept.contains(&to) {
                kept.push(from);
            }
        }
        for name in kept {
            match state.folder.get(&name) {
                Some(&inode) => state.folder_on_flash.insert(name, inode),
                None => state.folder_on_flash.remove(&name),
            };
        }
        state.folder = state.folder_on_flash.clone();
        state.forget_orphans();
        for file in state.files.values_mut() {
            let Some(dirty_from) = file.dirty_from.take() else { continue };
            let (old, new) = (file.flash.len(), file.cached.len());
            let length = if random.f64() < luck { new } else { random.usize(old.min(new)..=new) };
            let junk = random.bool();
            file.flash.resize_with(length, || if junk { random.u8(..) } else { 0 });
            for start in (dirty_from / SECTOR_BYTES * SECTOR_BYTES..length).step_by(SECTOR_BYTES) {
                let sector = start..length.min(start + SECTOR_BYTES);
                if random.f64() < luck {
                    file.flash[sector.clone()].copy_from_slice(&file.cached[sector]);
                }
            }
            file.cached.clone_from(&file.flash);
        }
    }
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        self.steps += 1;
        let mishap = self.mishap.take_if(|(at, _)| *at == self.steps).map(|(_, mishap)| mishap);
        self.has_halted |= mishap == Some(Mishap::Halt);
        if self.has_halted || mishap.is_some() {
            Err(io::Error::new(io::ErrorKind::InvalidData, "injected"))
        } else {
            Ok(())
        }
    }

    /// Fails if a change that writes this many bytes is refused.
    fn allow_change(&self, bytes: usize) -> io::Result<()> {
        match self.refuses_changes {
            Some(io::ErrorKind::StorageFull) if bytes == 0 => Ok(()),
            Some(kind) => Err(kind.into()),
            None => Ok(()),
        }
    }

    fn file(&mut self, name: &str) -> io::Result<&mut File> {
        self.folder
            .get(name)
            .and_then(|inode| self.files.get_mut(inode))
            .ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn forget_orphans(&mut self) {
        let live: std::collections::BTreeSet<u64> =
            self.folder.values().chain(self.folder_on_flash.values()).copied().collect();
        self.files.retain(|inode, _| live.contains(inode));
    }
}

impl Disk for SimulatedDisk {
    fn open(&self) -> io::Result<Vec<(String, u64)>> {
        self.state().step()?;
        Ok(self.sizes())
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.state();
        state.step()?;
        if state.unreadable.iter().any(|file| file == name) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let hits_bad = state
            .bad_offset
            .is_some_and(|bad| (offset..offset + buffer.len() as u64).contains(&bad));
        let bytes = state.file(name)?.cached.get(offset as usize..).unwrap_or_default();
        if hits_bad && name.ends_with(".ordinary") {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let count = bytes.len().min(buffer.len());
        buffer[..count].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        let had_halted = state.has_halted;
        let outcome = state.step();
        if had_halted {
            return outcome;
        }
        state.allow_change(bytes.len())?;
        if offset == 0 && !state.folder.contains_key(name) {
            let inode = state.steps;
            state.files.insert(inode, File::default());
            state.folder.insert(name.to_owned(), inode);
        }
        // A write that fails has done half.
        let (offset, bytes) = (
            offset as usize,
            &bytes[..if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 }],
        );
        state.written_bytes += bytes.len() as u64;
        let file = state.file(name)?;
        file.cached.resize(file.cached.len().max(offset + bytes.len()), 0);
        file.cached[offset..][..bytes.len()].copy_from_slice(bytes);
        file.dirty_from = Some(file.dirty_from.map_or(offset, |from| from.min(offset)));
        outcome
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        state.syncs += 1;
        let file = state.file(name)?;
        if let Some(from) = file.dirty_from.take().map(|from| from.min(file.flash.len())) {
            file.flash.truncate(from);
            file.flash.extend(&file.cached[from..]);
        }
        Ok(())
    }

    fn sync_folder(&self) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        state.syncs += 1;
        state.folder_on_flash = state.folder.clone();
        state.renames.clear();
        state.forget_orphans();
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        state.allow_change(0)?;
        state.folder.remove(name).map(drop).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        state.step()?;
        state.allow_change(0)?;
        let inode = state.folder.remove(from).ok_or(io::ErrorKind::NotFound)?;
        state.folder.insert(to.to_owned(), inode);
        state.renames.push((from.to_owned(), to.to_owned()));
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        self.state().step()?;
        let (total, others) = self.state().size.unwrap_or((1 << 40, 0));
        let ours: u64 = self.sizes().iter().map(|&(_, bytes)| super::on_disk(bytes)).sum();
        Ok(Space { free: total.saturating_sub(others + ours), total })
    }
}
