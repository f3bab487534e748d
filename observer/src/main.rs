//! The `stormlog-observe` command.

fn main() -> std::process::ExitCode {
    stormlog_observe::main()
}
