//! What the files of one configuration share: which of them a job has replaced, and their hash.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use ring::digest;

/// A configuration's hash has this many hex digits.
const HASH_DIGITS: usize = 16;

/// Finds the files that a configuration names, and notes the text of those that are read.
#[derive(Default)]
pub struct Files {
    /// For each path that a job has brought a file for, where that file is.
    replaced: BTreeMap<PathBuf, PathBuf>,
    /// Those of them that have been asked for.
    located: Mutex<BTreeSet<PathBuf>>,
    hashes: Mutex<BTreeSet<String>>,
}

impl Files {
    /// Each pair is a path as a configuration names it, and the file to use in its place.
    pub fn replacing(pairs: impl IntoIterator<Item = (PathBuf, PathBuf)>) -> Self {
        let replaced = pairs.into_iter().map(|(named, real)| (normalized(&named), real)).collect();
        Self { replaced, ..Self::default() }
    }

    /// The file that stands for `path`.
    pub fn locate(&self, path: PathBuf) -> PathBuf {
        let Some((named, real)) = self.replaced.get_key_value(&normalized(&path)) else {
            return path;
        };
        self.located.lock().unwrap_or_else(PoisonError::into_inner).insert(named.clone());
        real.clone()
    }

    /// Whether the file that stands for `path` has been asked for.
    pub fn is_used(&self, path: &Path) -> bool {
        self.located.lock().unwrap_or_else(PoisonError::into_inner).contains(&normalized(path))
    }

    pub(super) fn note(&self, text: &str) {
        self.hashes.lock().unwrap_or_else(PoisonError::into_inner).insert(sha256(text.as_bytes()));
    }

    /// A hash of the texts that have been read, whatever their names and their order.
    pub fn hash(&self) -> String {
        let hashes = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        let all: String = hashes.iter().map(String::as_str).collect();
        sha256(all.as_bytes())[..HASH_DIGITS].to_owned()
    }
}

/// The SHA-256 of `bytes`, as `sha256sum` prints it.
pub fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes))
}

/// The same for a file of any size.
#[expect(clippy::disallowed_methods, reason = "the driver for users' files")]
pub fn sha256_of_file(path: &Path) -> io::Result<String> {
    let (mut file, mut context) = (File::open(path)?, digest::Context::new(&digest::SHA256));
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(hex(context.finish()))
}

fn hex(digest: digest::Digest) -> String {
    let mut text = String::new();
    for byte in digest.as_ref() {
        // A `String` takes every write.
        let _ = write!(text, "{byte:02x}");
    }
    text
}

/// An absolute path without `..`. The disk is not asked, because a job's folders are not on it.
fn normalized(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in std::path::absolute(path).unwrap_or_default().components() {
        if component == Component::ParentDir {
            normal.pop();
        } else {
            normal.push(component);
        }
    }
    normal
}
