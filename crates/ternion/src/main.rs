//! The `ternion` command.

fn main() -> std::process::ExitCode {
    ternion::cli::main()
}
