//! Compiles `proto/` with protox, so that building needs no `protoc`, and lays a release out.

#[path = "cross/linker.rs"]
mod linker;

use std::env;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["ampgate/v1/catalog.proto", "ampgate/v1/command.proto", "ampgate/v1/data.proto"];
    let descriptors = protox::compile(files, ["proto"])?;
    // The comments hold pseudo-code, which rustdoc would try to run.
    prost_build::Config::new().disable_comments(["."]).btree_map(["."]).compile_fds(descriptors)?;
    lay_out();
    Ok(())
}

/// Only lld gets `layout.ld`: GNU ld spends more than ten minutes on its patterns.
fn lay_out() {
    println!("cargo::rerun-if-changed=layout.ld");
    let variable = |name| env::var(name).unwrap_or_default();
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--target", &variable("TARGET"), "--out-dir", &variable("OUT_DIR")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'));
    if variable("PROFILE") == "release" && linker::is_lld(&variable("RUSTC_LINKER"), &mut rustc) {
        println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", variable("CARGO_MANIFEST_DIR"));
    }
}
