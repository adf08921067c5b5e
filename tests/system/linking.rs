//! `layout.ld` goes to no linker but lld.

#[path = "../../cross/linker.rs"]
mod linker;

use std::process::Command;

use tempfile::TempDir;

/// What `build.rs` concludes, and whether lld has signed the library that it linked on the way.
fn guess_and_truth(flags: &[&str]) -> (bool, bool) {
    let folder = TempDir::new().unwrap();
    let mut rustc = Command::new("rustc");
    let guess = linker::is_lld("", rustc.arg("--out-dir").arg(folder.path()).args(flags));
    let library = std::fs::read(folder.path().join("libnull.so")).unwrap();
    (guess, String::from_utf8_lossy(&library).contains("Linker: LLD"))
}

#[test]
fn the_default_linker_is_known_for_what_it_is() {
    let (guess, truth) = guess_and_truth(&[]);
    assert_eq!(guess, truth);
}

#[test]
fn gnu_ld_is_not_taken_for_lld() {
    assert_eq!(guess_and_truth(&["-Clink-arg=-fuse-ld=bfd"]), (false, false));
    assert!(!linker::is_lld("aarch64-linux-gnu-gcc", &mut Command::new("rustc")));
}
