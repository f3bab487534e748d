//! `cargo xtask vm-test`: runs the known-answer tests on other kernels, under QEMU.
//!
//! The machine is emulated and has no disk or network, so this needs neither root nor KVM.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::PossibleValuesParser;
use xshell::{Shell, cmd};

use crate::project::{self, CargoArtifacts, OBSERVER};
use crate::{cache, fetch};

/// Far above a usual run; only there to end a kernel that hangs.
const TIME_LIMIT: &str = "30m";

#[derive(clap::Args)]
pub struct Args {
    /// The kernel to boot; may repeat.
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(kernels()))]
    #[arg(default_value = "kernel-6.1")]
    kernel: Vec<String>,
    /// Run the end-to-end tests whose name contains this.
    #[arg(default_value = "known_answer")]
    filter: String,
}

fn kernels() -> impl Iterator<Item = &'static str> {
    fetch::names().filter(|name| fetch::is_kernel(name))
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the kernels are x86-64, and this machine is not");
    cache::require("qemu-system-x86_64", "install qemu-system-x86")?;
    cache::require("cpio", "install cpio")?;
    let busybox = cache::require("busybox", "install busybox-static")?;

    let wanted = |name: &&str| args.kernel.iter().any(|kernel| kernel == name);
    let assets = fetch::fetch(sh, kernels().filter(wanted))?;
    let scratch = tempfile::tempdir()?;
    let initramfs = pack(sh, scratch.path(), &busybox, &args.filter)?;

    // Side by side, since a guest keeps one CPU busy.
    let start = |name: &'static str| {
        let qemu = qemu(sh, &assets.join(name).join("vmlinuz"), &initramfs);
        (name, thread::spawn(move || verdict(&boot(name, qemu)?)))
    };
    let mut failed = Vec::new();
    for (name, guest) in Vec::from_iter(kernels().filter(wanted).map(start)) {
        match guest.join().unwrap_or_else(|panic| resume_unwind(panic)) {
            Ok(passed) => eprintln!("{name}: {passed} passed"),
            Err(error) => failed.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    Ok(())
}

/// Builds the tests and packs them, with all that they load, into an initramfs under `scratch`.
fn pack(sh: &Shell, scratch: &Path, busybox: &Path, filter: &str) -> Result<PathBuf> {
    let built =
        CargoArtifacts::by_cargo(sh, &["test", "--workspace", "--test", "e2e", "--no-run"])?;
    let (tests, observer) = (built.executable("e2e")?, built.executable(OBSERVER)?);
    let simulator = project::simulator(sh)?;

    let mut files = BTreeSet::from([tests.clone(), observer.clone(), busybox.to_owned()]);
    files.extend(cmd!(sh, "find {simulator} -xtype f").read()?.lines().map(PathBuf::from));
    let libraries = shared_libraries(sh, &files)?;
    files.extend(libraries);

    // Every file keeps its path, so run paths and paths compiled into the tests stay true.
    let root = scratch.join("root");
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let cargo_tmp = observer.ancestors().nth(2).context("no target folder")?.join("tmp");
    for dir in ["bin", "dev", "proc", "sys", "tmp"].map(Path::new).into_iter().chain([&*cargo_tmp])
    {
        sh.create_dir(inside(dir))?;
    }
    for file in &files {
        let copy = inside(file);
        sh.create_dir(copy.parent().unwrap_or(&root))?;
        sh.copy_file(file, copy)?;
    }
    sh.copy_file(busybox, root.join("bin/busybox"))?;
    sh.write_file(root.join("init"), include_str!("vm_init.sh"))?;
    cmd!(sh, "chmod +x {root}/init").quiet().run()?;
    let [tests, observer, simulator, filter] =
        [&tests, &observer, &simulator, Path::new(filter)].map(quoted);
    sh.write_file(
        root.join("run-tests"),
        format!(
            "STORMLOG_TEST_BINARY={observer} STORMLOG_TEST_SIM={simulator} \
             exec {tests} --test-threads=1 --color=never {filter}\n"
        ),
    )?;

    let initramfs = scratch.join("initramfs");
    let _cwd = sh.push_dir(&root);
    cmd!(sh, "cpio --create --quiet --null --format newc --owner 0:0 --file {initramfs}")
        .stdin(cmd!(sh, "find . -print0").output()?.stdout)
        .quiet()
        .run()?;
    Ok(initramfs)
}

fn quoted(word: &Path) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}

/// The libraries and the loader that `files` need. Those that are not programs add none.
fn shared_libraries(sh: &Shell, files: &BTreeSet<PathBuf>) -> Result<Vec<PathBuf>> {
    let listing = cmd!(sh, "ldd {files...}").ignore_status().ignore_stderr().read()?;
    Ok(listing
        .lines()
        .filter_map(|line| line.rsplit_once(" (0x"))
        .map(|(names, _)| names.rsplit(" => ").next().unwrap_or(names).trim())
        .filter(|path| path.starts_with('/'))
        .map(PathBuf::from)
        .collect())
}

/// One thread takes turns at both CPUs. With one each, QEMU 7.2 may go on running a stale
/// translation of code that the kernel has patched for a tracepoint, and the guest panics or hangs.
fn qemu(sh: &Shell, kernel: &Path, initramfs: &Path) -> Command {
    Command::from(cmd!(
        sh,
        "timeout --foreground {TIME_LIMIT} qemu-system-x86_64 -accel tcg,thread=single -cpu max
         -smp 2 -m 2G -nic none -display none -monitor none -serial stdio -no-reboot
         -kernel {kernel} -initrd {initramfs} -append 'console=ttyS0 quiet panic=-1 mitigations=off'"
    ))
}

/// Shows the guest's console behind its name, and returns the text.
fn boot(name: &str, mut qemu: Command) -> Result<String> {
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut console = String::new();
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?).trim_end());
        print!("{name}: {line}");
        console.push_str(&line);
    }
    let status = qemu.wait()?;
    ensure!(status.success(), "QEMU failed or ran past {TIME_LIMIT} ({status})");
    Ok(console)
}

/// How many tests passed. QEMU exits with 0 whatever happened inside, so the console decides.
fn verdict(console: &str) -> Result<u32> {
    match console.lines().find_map(|line| line.strip_prefix("tests exited with ")) {
        Some("0") => {}
        Some(code) => bail!("the tests exited with {code}"),
        None => bail!("the machine stopped before the tests ended"),
    }
    console
        .lines()
        .find_map(|line| line.strip_prefix("test result: ok. ")?.split(' ').next()?.parse().ok())
        .filter(|&passed| passed > 0)
        .context("no test ran")
}

#[cfg(test)]
mod tests {
    use super::verdict;

    #[test]
    fn only_a_clean_exit_after_some_tests_passes() {
        let console = |passed, code| {
            format!("test result: ok. {passed} passed; 0 failed\ntests exited with {code}\n")
        };
        assert_eq!(verdict(&console(3, 0)).unwrap(), 3);
        assert!(verdict(&console(0, 0)).is_err());
        assert!(verdict(&console(3, 101)).is_err());
        assert!(verdict("test result: ok. 3 passed; 0 failed\nKernel panic\n").is_err());
    }
}
