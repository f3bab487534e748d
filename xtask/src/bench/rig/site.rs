//! Where a probe really sits, read from the memory of a job of ours.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSegment, ObjectSymbol};

pub const SYMBOL: &str = "cuLaunchKernel";
/// Any site is among a function's first few instructions.
const PROLOGUE_BYTES: usize = 32;
/// Perf links go one at a time, after the observer has exited.
const PATIENCE: Duration = Duration::from_secs(30);

/// `cuLaunchKernel` in one process.
pub struct LaunchFunction {
    pub pid: u32,
    pub library: PathBuf,
    pub file_offset: u64,
    address: u64,
    prologue: Vec<u8>,
}

impl LaunchFunction {
    pub fn find(pid: u32, library: &Path) -> Result<Self> {
        let (library, bytes) = (library.canonicalize()?, fs::read(library)?);
        let elf = object::File::parse(&*bytes).ok().context("the driver is no ELF file")?;
        let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(SYMBOL));
        let linked_at = symbol.with_context(|| format!("the driver has no {SYMBOL}"))?.address();
        let segment = (elf.segments())
            .find(|segment| {
                (segment.address()..segment.address() + segment.size()).contains(&linked_at)
            })
            .context("the function is in no segment")?;
        let file_offset = linked_at - segment.address() + segment.file_range().0;

        // A shared library is linked at 0, so its first mapping is its base.
        let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
        let first = maps.lines().find(|line| line.ends_with(&*library.to_string_lossy()));
        let (base, _) =
            first.and_then(|line| line.split_once('-')).context("no driver is mapped")?;
        let address = u64::from_str_radix(base, 16)? + linked_at;
        let prologue = bytes[file_offset as usize..][..PROLOGUE_BYTES].to_vec();
        Ok(Self { pid, library, file_offset, address, prologue })
    }

    /// How far into the function its breakpoint is, if it has one.
    pub fn breakpoint(&self) -> Result<Option<u64>> {
        let mut now = [0; PROLOGUE_BYTES];
        File::open(format!("/proc/{}/mem", self.pid))?.read_exact_at(&mut now, self.address)?;
        Ok(now.iter().zip(&self.prologue).position(|(now, was)| now != was).map(|at| at as u64))
    }

    /// Waits until the function has a breakpoint, or has none.
    pub fn wait_until_probed(&self, probed: bool) -> Result<()> {
        let start = Instant::now();
        while self.breakpoint()?.is_some() != probed {
            let what = if probed { "set" } else { "removed" };
            ensure!(start.elapsed() < PATIENCE, "the breakpoint in {SYMBOL} was never {what}");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}
