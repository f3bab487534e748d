//! `cargo xtask demo`: observes the bundled workload, on a real GPU if there is one.

use anyhow::Result;
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::project;

const OUT: &str = "stormlog-out";

pub fn run(sh: &Shell) -> Result<()> {
    let observer = project::release_binary(sh)?;
    let simulator = project::simulator(sh)?;
    let state = tempfile::tempdir()?;

    // As arguments of `env`, because sudo drops LD_LIBRARY_PATH from its own environment.
    let mut variables = Vec::new();
    let check: Value = serde_json::from_str(&cmd!(sh, "{observer} check --json").read()?)?;
    if check["devices"][0]["vendor"] == "nvidia" {
        eprintln!("The demo runs on this machine's NVIDIA GPU.");
    } else {
        eprintln!(
            "No NVIDIA GPU here, so the demo runs on a SIMULATED one. \
             The probes are real; the device and its readings are not."
        );
        variables.push(format!("LD_LIBRARY_PATH={}", simulator.join("lib").display()));
        variables.push(format!("SIMGPU_DIR={}", state.path().display()));
    }
    let sudo = project::sudo()?;
    cmd!(sh, "env {sudo...} env {variables...} {observer} run --out {OUT} -- {simulator}/bin/demo")
        .quiet()
        .run()?;

    let out = sh.current_dir().join(OUT);
    eprintln!("\nTo read it again: {} analyze {}", observer.display(), out.display());
    Ok(())
}
