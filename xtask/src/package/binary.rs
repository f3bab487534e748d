//! Building a binary that holds no path of this machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::notices::Crates;
use crate::project::{CargoArtifacts, OBSERVER};

pub fn build(sh: &Shell, profile: &str, crates: &Crates) -> Result<PathBuf> {
    // A panic's message names its source file. Of two prefixes that match, the later wins.
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let version = cmd!(sh, "rustc --version --verbose").read()?;
    let commit = version.lines().find_map(|line| line.strip_prefix("commit-hash: ")).unwrap_or("");
    let mut prefixes = vec![
        (sh.current_dir(), "/src".to_owned()),
        // As the standard library is named where rust-src is not installed.
        (sysroot.join("lib/rustlib/src/rust"), format!("/rustc/{commit}")),
    ];
    let registries = BTreeSet::from_iter(crates.folders().filter_map(|folder| folder.parent()));
    prefixes
        .extend(registries.into_iter().map(|registry| (registry.to_owned(), "/crates".to_owned())));
    let flags =
        prefixes.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));

    let _flags = sh.push_env("CARGO_ENCODED_RUSTFLAGS", Vec::from_iter(flags).join("\x1f"));
    let _whole = sh.push_env("CARGO_INCREMENTAL", "0");
    // A folder of its own, since these flags and the usual ones would evict each other's work.
    let target = ["--target-dir", "target/package-build"];
    let build = ["build", "--locked", "--package", OBSERVER, "--profile", profile];
    let binary =
        CargoArtifacts::by_cargo(sh, &[&build[..], &target].concat())?.executable(OBSERVER)?;

    // Stripped first, since the C compiler's debug information is not remapped.
    let stripped = binary.with_extension("stripped");
    strip(sh, &binary, &stripped)?;
    let text = String::from_utf8_lossy(&sh.read_binary_file(&stripped)?).into_owned();
    let private = prefixes[1..].iter().map(|(from, _)| from.clone());
    for path in private.chain(["observer", "target"].map(|folder| sh.current_dir().join(folder))) {
        let path = format!("{}/", path.display());
        // A checkout in `/src` has the name that all are given.
        ensure!(path.starts_with("/src/") || !text.contains(&path), "the binary holds {path}");
    }
    Ok(stripped)
}

pub fn strip(sh: &Shell, from: &Path, to: &Path) -> Result<()> {
    Ok(cmd!(sh, "strip --remove-section .comment -o {to} {from}").quiet().run()?)
}
