//! Tells `build.rs` which linker a build will use.

use std::process::Command;

/// `chosen` is the linker that cargo was given, or empty. `rustc` has the build's target and flags.
pub fn is_lld(chosen: &str, rustc: &mut Command) -> bool {
    if !chosen.is_empty() {
        return chosen.contains("zigcc");
    }
    // The default depends on the target and on who built the compiler, so link an empty library.
    let linked = rustc.args(["/dev/null", "--crate-type=cdylib", "--print=link-args"]).output();
    linked.is_ok_and(|linked| {
        let command = String::from_utf8_lossy(&linked.stdout);
        command.rsplit_once("-fuse-ld=").is_some_and(|(_, last)| last.starts_with("lld"))
    })
}
