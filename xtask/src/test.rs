//! `cargo xtask test`: builds as the invoking user, and runs only the test binaries as root.

use anyhow::Result;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{fetch, project};

/// Most tests wait for a job or for a second's tick, so more run at once than there are CPUs.
const SIDE_BY_SIDE: &str = "--test-threads=3";
const ONE_AT_A_TIME: &str = "--test-threads=1";
/// Tests whose names contain one of these measure time, load or the machine's own counters. They run
/// one at a time, after the others.
const ALONE: &[&str] = &[
    "budget::",
    "compare::",
    "context::",
    "kernel::",
    "leaks::",
    "llama::",
    "profile",
    "python::a_pytorch",
    "serving::an_open_loop",
    "serving::latencies",
    "serving::llama",
    "verdicts::",
    "waits::",
];

const HEAVY_NOT_RUN: &str = "NOT RUN: the tests on PyTorch for CUDA, which is over 5 GiB.\n\
    Run them with `cargo xtask test --heavy`. They need no GPU.";

#[derive(clap::Args)]
pub struct Args {
    /// Fetch real libraries and programs (several GiB), and run the tests on those instead.
    #[arg(long)]
    real: bool,
    /// Fetch PyTorch for CUDA (over 5 GiB), and run the tests on that, over the simulated GPU.
    #[arg(long, conflicts_with = "real")]
    heavy: bool,
    /// Run only the tests whose name contains this.
    filter: Option<String>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    // Built here so that the tests, as root, leave no root-owned files in `target`.
    let _simulator = sh.push_env("STORMLOG_TEST_SIM", project::simulator(sh)?);
    let mut options = vec!["--workspace".to_owned(), "--no-fail-fast".to_owned()];
    if let Some(sudo) = project::sudo()? {
        // sudo resets PATH whatever it is told. Without SUDO_*, the observer does not hand its
        // workloads back to the invoking user, so tests behave as they do for root.
        let path = format!("PATH={}", sh.var("PATH")?);
        let unset = ["SUDO_UID", "SUDO_GID", "SUDO_USER"].map(|name| format!("--unset={name}"));
        let runner = [&[sudo.into(), "--preserve-env".into(), "env".into()], &unset[..], &[path]];
        let setting = format!("target.'cfg(all())'.runner={}", json!(runner.concat()));
        options.extend(["--config".into(), setting]);
    }
    let (options, filter) = (&options, &args.filter);
    let test = |targets: &[&str], which: &[&str]| {
        cmd!(sh, "cargo test {options...} {targets...} -- {which...} {filter...}").run()
    };
    // With a filter, the few tests that it names all run one at a time.
    let in_two_passes = |target: &str| {
        let target = ["--test", target];
        if filter.is_some() {
            return test(&target, &[ONE_AT_A_TIME]);
        }
        let skips = ALONE.iter().flat_map(|it| ["--skip", it]);
        let together = test(&target, &Vec::from_iter(skips.chain([SIDE_BY_SIDE])));
        test(&target, &[ALONE, &[ONE_AT_A_TIME]].concat()).and(together)
    };
    if args.heavy {
        let assets = fetch::fetch(sh, [fetch::CUDA_TORCH, "stormlog"])?;
        let _assets = sh.push_env("STORMLOG_TEST_ASSETS", assets);
        // Among the tests on real programs, the heavy ones are the ignored ones.
        return Ok(test(&["--test", "real"], &["--ignored", ONE_AT_A_TIME])?);
    }
    if args.real {
        let needed = |name: &&str| !fetch::is_kernel(name) && *name != fetch::CUDA_TORCH;
        let assets = fetch::fetch(sh, fetch::names().filter(needed))?;
        let _assets = sh.push_env("STORMLOG_TEST_ASSETS", assets);
        // The unit tests that need an asset are ignored ones, as are those that only give figures.
        let units = test(&["--lib"], &["--ignored", "--skip", "on_demand"]);
        let result = in_two_passes("real").and(units);
        eprintln!("\n{HEAVY_NOT_RUN}");
        return Ok(result?);
    }
    // Together, so that the two builds of the library run side by side.
    cmd!(sh, "cargo test {options...} --lib --examples --test e2e --no-run").run()?;
    let units = test(&["--lib", "--examples"], &[]);
    let result = in_two_passes("e2e").and(units);
    eprintln!(
        "\nNOT RUN: the tests on real CUDA and HIP libraries, llama.cpp, PyTorch and Stormlog.\n\
         Run them with `cargo xtask test --real`. They need no GPU.\n{HEAVY_NOT_RUN}"
    );
    Ok(result?)
}
