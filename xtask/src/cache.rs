//! The per-user folder of downloaded tools and test assets, shared by all checkouts.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// Written last, and holds the recipe. A folder without it is the remains of an interrupted run.
const STAMP: &str = ".ready";

/// `$XDG_CACHE_HOME/stormlog-observe`, or the same under `~/.cache`.
pub fn root() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("no place for a cache: set XDG_CACHE_HOME or HOME")?;
    Ok(base.join("stormlog-observe"))
}

/// Returns the cache's folder `name`, calling `fill` first unless `recipe` already made it.
///
/// Conda and Python environments record their own path, so they cannot be built aside and renamed.
/// The stamp makes the step all-or-nothing instead, and a lock serialises concurrent runs.
pub fn provide(
    name: &str,
    recipe: &str,
    fill: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let root = root()?;
    let dir = root.join(name);
    let locks = root.join("locks");
    fs::create_dir_all(&locks).with_context(|| format!("cannot create {}", locks.display()))?;
    let lock = File::create(locks.join(name.replace('/', "-")))?;
    lock.lock()?;

    if fs::read_to_string(dir.join(STAMP)).is_ok_and(|stamp| stamp == recipe) {
        return Ok(dir);
    }
    eprintln!("fetching {name} into {}", root.display());
    if dir.exists() {
        fs::remove_dir_all(&dir).with_context(|| format!("cannot remove {}", dir.display()))?;
    }
    fs::create_dir_all(&dir)?;
    if let Err(error) = fill(&dir) {
        // The stamp is missing either way; this only keeps tests from finding half an asset.
        let _ = fs::remove_dir_all(&dir);
        return Err(error.context(format!("cannot fetch {name}")));
    }
    fs::write(dir.join(STAMP), recipe)?;
    Ok(dir)
}

/// Fails, saying how to get it, unless `program` is on `PATH`.
pub fn require(program: &str, remedy: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .map(|dir| dir.join(program))
        .find(|candidate| candidate.is_file())
        .with_context(|| format!("{program} is not on PATH: {remedy}"))
}

/// Makes `dir` a conda-forge environment. `specs` may hold options such as `--no-deps`.
pub fn conda(sh: &Shell, dir: &Path, specs: &[&str]) -> Result<()> {
    require("micromamba", "install it (https://mamba.readthedocs.io)")?;
    let packages = root()?.join("conda");
    // micromamba refuses a folder that exists and is not an environment.
    sh.remove_path(dir)?;
    // Its `--quiet` hides errors too, so keep all that it says and show that on failure.
    let output = cmd!(
        sh,
        "micromamba create --yes --root-prefix {packages} --prefix {dir}
         --override-channels --channel conda-forge {specs...}"
    )
    .ignore_status()
    .output()?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success(), "micromamba failed:\n{}", String::from_utf8_lossy(&said));
    Ok(())
}

/// Makes `dir` a Python environment that holds `requirements`.
pub fn venv(sh: &Shell, dir: &Path, requirements: &[&str]) -> Result<()> {
    require("python3", "install Python 3.10 or later, with its venv module")?;
    cmd!(sh, "python3 -m venv {dir}").run()?;
    cmd!(sh, "{dir}/bin/pip install --quiet {requirements...}").run()?;
    Ok(())
}
