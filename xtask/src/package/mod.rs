//! `cargo xtask package`: a tarball and a Debian package, the same bytes from the same source.

mod binary;
mod contents;
mod notices;
pub mod service_test;

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use self::contents::{Contents, Layout};
use crate::cache;
use crate::project::OBSERVER;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Pack this binary, and build none.
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The cargo profile to build with.
    #[arg(long, value_name = "NAME", default_value = "release", conflicts_with = "binary")]
    profile: String,
    /// Where to put the packages [default: target/package].
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    cache::require("dpkg-shlibdeps", "install dpkg-dev")?;
    let time = sh
        .var("SOURCE_DATE_EPOCH")
        .or_else(|_| cmd!(sh, "git log -1 --no-show-signature --format=%ct").read())
        .context("packages are made from a git checkout")?;
    // dpkg-deb reads this too.
    let _time = sh.push_env("SOURCE_DATE_EPOCH", &time);
    let _locale = sh.push_env("LC_ALL", "C");

    let crates = notices::Crates::linked(sh)?;
    let binary = match &args.binary {
        Some(path) => std::path::absolute(path)?,
        None => binary::build(sh, &args.profile, &crates)?,
    };
    let scratch = tempfile::tempdir()?;
    let contents = Contents::gather(sh, scratch.path(), &binary, &crates, &time)?;

    let out = match &args.out {
        Some(path) => std::path::absolute(path)?,
        None => {
            // The container file installs every package that it finds there.
            sh.remove_path("target/package")?;
            "target/package".into()
        }
    };
    let out = sh.create_dir(out)?;
    let _cwd = sh.push_dir(scratch.path());
    for package in [tarball(sh, &contents, &out)?, deb(sh, &contents, &out)?] {
        println!("{}", package.display());
    }
    Ok(())
}

fn tarball(sh: &Shell, contents: &Contents, out: &Path) -> Result<PathBuf> {
    let name = format!("{OBSERVER}-{VERSION}-{ARCH}-linux");
    contents.install(sh, Path::new(&name), Layout::UsrLocal)?;
    settle(sh, Path::new(&name))?;
    let package = out.join(format!("{name}.tar.gz"));
    cmd!(
        sh,
        "tar --create --file {package} --use-compress-program 'gzip -n' --format gnu --sort name
         --owner root:0 --group root:0 {name}"
    )
    .quiet()
    .run()?;
    Ok(package)
}

fn deb(sh: &Shell, contents: &Contents, out: &Path) -> Result<PathBuf> {
    // The folders that dpkg-shlibdeps expects.
    let root = Path::new("debian").join(OBSERVER);
    sh.write_file("debian/control", "")?;
    contents.install(sh, &root.join("usr"), Layout::Debian)?;
    sh.create_dir(root.join("etc").join(OBSERVER))?;
    sh.copy_file(
        contents.deploy("config.toml"),
        root.join("etc").join(OBSERVER).join("config.toml"),
    )?;

    // As dpkg-gencontrol counts, which does not depend on the file system.
    let sizes = cmd!(sh, "find {root} -type d -printf '1\\n' -o -printf '%s\\n'").read()?;
    let kib =
        sizes.lines().filter_map(|line| line.parse::<u64>().ok()).map(|bytes| bytes.div_ceil(1024));
    let sums = {
        let _cwd = sh.push_dir(&root);
        let files = cmd!(sh, "find usr -type f").read()?;
        let mut files = Vec::from_iter(files.lines());
        files.sort_unstable();
        cmd!(sh, "md5sum {files...}").output()?.stdout
    };
    sh.write_file(root.join("DEBIAN/md5sums"), sums)?;
    for file in ["conffiles", "postinst", "prerm", "postrm"] {
        sh.copy_file(contents.deploy("debian").join(file), root.join("DEBIAN").join(file))?;
    }
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    let depends = cmd!(sh, "dpkg-shlibdeps -O {root}/usr/bin/{OBSERVER}").read()?;
    let control = sh
        .read_file(contents.deploy("debian/control"))?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", &kib.sum::<u64>().to_string())
        .replace("@DEPENDS@", depends.trim_start_matches("shlibs:Depends="));
    sh.write_file(root.join("DEBIAN/control"), control)?;
    settle(sh, &root)?;

    let package = out.join(format!("{OBSERVER}_{VERSION}_{architecture}.deb"));
    // With xz, the bytes would depend on whether there is more than one CPU.
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip -z6 --build {root} {package}").read()?;
    Ok(package)
}

/// Gives every file a mode and a time that owe nothing to the umask or the clock.
fn settle(sh: &Shell, root: &Path) -> Result<()> {
    let time = sh.var("SOURCE_DATE_EPOCH")?;
    cmd!(sh, "chmod --recursive u=rwX,go=rX,ug-s {root}").quiet().run()?;
    cmd!(sh, "find {root} -exec touch --no-dereference --date @{time} '{}' +").quiet().run()?;
    Ok(())
}
