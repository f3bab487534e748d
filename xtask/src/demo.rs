//! `cargo xtask demo`: observes a workload that leaks and then dies, on a real GPU if there is one.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::project;

const OUT: &str = "stormlog-out";
/// The workload's leak fills this in eight seconds.
const SIMULATED_BYTES: u64 = 640 << 20;
/// How the workload exits when it has run out of memory, as it is meant to.
const ENOMEM: i32 = 12;

pub fn run(sh: &Shell) -> Result<()> {
    let observer = project::release_binary(sh)?;
    let simulator = project::simulator(sh)?;
    let state = tempfile::tempdir()?;

    // As arguments of `env`, because sudo drops LD_LIBRARY_PATH from its own environment.
    let mut variables = Vec::new();
    let mut until_full = None;
    let check: Value = serde_json::from_str(&cmd!(sh, "{observer} check --json").read()?)?;
    if check["devices"][0]["vendor"] == "nvidia" {
        eprintln!(
            "The demo runs on this machine's NVIDIA GPU. So as not to fill it, the workload leaks \
             a few hundred MiB, and then asks for more than the whole device."
        );
        let visible = sh.var("CUDA_VISIBLE_DEVICES").ok();
        variables.extend(visible.map(|devices| format!("CUDA_VISIBLE_DEVICES={devices}")));
    } else {
        eprintln!(
            "No NVIDIA GPU here, so the demo runs on a SIMULATED one. \
             The probes are real; the device and its readings are not."
        );
        variables.push(format!("LD_LIBRARY_PATH={}", simulator.join("lib").display()));
        variables.push(format!("SIMGPU_DIR={}", state.path().display()));
        variables.extend([format!("SIMGPU_MEMORY={SIMULATED_BYTES}"), "SIMGPU_DEVICES=1".into()]);
        until_full = Some("--until-full");
    }
    let sudo = project::sudo()?;
    let observed = cmd!(
        sh,
        "env {sudo...} env {variables...} {observer} run --out {OUT} --
         {simulator}/bin/demo {until_full...}"
    );
    let status = Command::from(observed).status()?;
    ensure!(status.code() == Some(ENOMEM), "the demo ended before its OOM, with {status}");

    let out = sh.current_dir().join(OUT);
    eprintln!("\nTo read it again: {} analyze {}", observer.display(), out.display());
    Ok(())
}
