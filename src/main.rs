//! The `ampgate` program. The tour starts in `lib.rs`.

fn main() -> std::process::ExitCode {
    ampgate::main()
}
