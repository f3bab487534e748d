//! Project chores, run as `cargo xtask VERB`. Each verb is one file.

mod build_ebpf;
mod cache;
mod lint;
mod toolchain;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// Project chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Rebuild the committed eBPF objects.
    BuildEbpf(build_ebpf::Args),
    /// Run rustfmt, clippy, ruff and mypy.
    Lint,
}

fn main() -> Result<()> {
    let verb = Verb::parse();
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize()?);
    match verb {
        Verb::BuildEbpf(args) => build_ebpf::run(&sh, &args),
        Verb::Lint => lint::run(&sh),
    }
}
