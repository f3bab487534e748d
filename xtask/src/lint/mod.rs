//! `cargo xtask lint`: formatting and static checks of the Rust and the Python.

mod circles;
mod modules;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::cache;
use crate::toolchain::{ARCHES, Toolchain};

const PYTHON_TOOLS: &[&str] = &["ruff==0.17.8", "mypy==2.5.0"];
const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

/// Runs every check, so that one run shows all there is to fix.
pub fn run(sh: &Shell) -> Result<()> {
    let toolchain = Toolchain::find(sh)?;
    let python = cache::provide("tools/python-lint", &PYTHON_TOOLS.join(" "), |dir| {
        cache::venv(sh, dir, PYTHON_TOOLS)
    })?;

    let mut checks = vec![
        ("rustfmt", cmd!(sh, "cargo fmt --all --check")),
        ("clippy", cmd!(sh, "cargo clippy --workspace --all-targets {DENY_WARNINGS...}")),
        // `--all-targets` leaves out a target with `test = false`.
        ("clippy on tests", cmd!(sh, "cargo clippy --workspace --test '*' {DENY_WARNINGS...}")),
    ];
    for arch in ARCHES {
        checks.push(("clippy on eBPF", toolchain.cargo(sh, "clippy", arch)?.args(DENY_WARNINGS)));
    }
    checks.extend([
        ("ruff check", cmd!(sh, "{python}/bin/ruff check")),
        ("ruff format", cmd!(sh, "{python}/bin/ruff format --check")),
        ("mypy", cmd!(sh, "{python}/bin/mypy")),
    ]);

    let mut failed = Vec::new();
    for (name, check) in checks {
        if check.run().is_err() {
            failed.push(name);
        }
    }
    if let Err(error) = circles::check(sh) {
        eprintln!("{error:#}");
        failed.push("import circles");
    }
    failed.dedup();
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
