//! A child of ours, which does not outlive its handle.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};

use super::field_mib;

/// Longer than any child should be silent.
const PATIENCE: Duration = Duration::from_secs(120);
/// bpftrace misses a signal that comes between two of its polls.
const INTERRUPT_AGAIN: Duration = Duration::from_secs(5);

pub struct ChildProcess {
    child: Child,
    command: String,
    /// Of stdout and stderr together.
    lines: Receiver<String>,
}

impl ChildProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (output, writer) = io::pipe()?;
        let child =
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn();
        // Our own copies of the pipe would keep it from ending.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child = child.with_context(|| format!("cannot start `{name}`"))?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, command: name, lines })
    }

    /// Starts a workload, and waits until it says `ready`.
    pub fn ready(command: &mut Command) -> Result<Self> {
        let process = Self::start(command)?;
        process.line_starting("ready")?;
        Ok(process)
    }

    /// Lets it end by itself.
    pub fn wait(mut self) -> Result<()> {
        Ok(self.child.wait().map(drop)?)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send_line(&self) -> Result<()> {
        Ok(self.child.stdin.as_ref().context("no stdin")?.write_all(b"\n")?)
    }

    pub fn line_starting(&self, start: &str) -> Result<String> {
        let mut said = String::new();
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            if line.starts_with(start) {
                return Ok(line);
            }
            said += &format!("\n{line}");
        }
        bail!("`{}` never said `{start}`{said}", self.command)
    }

    pub fn skip_lines(&self) {
        while self.lines.try_recv().is_ok() {}
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        // SAFETY: takes no pointer. The child has not been waited for, so the pid is still its own.
        let result = unsafe { libc::kill(self.pid() as i32, signal) };
        ensure!(result == 0, io::Error::last_os_error());
        Ok(())
    }

    /// Sends SIGINT and waits for a clean exit. Gives the time that took, and the last output.
    pub fn interrupt(mut self) -> Result<(Duration, Vec<String>)> {
        let (start, mut said) = (Instant::now(), Vec::new());
        self.signal(libc::SIGINT)?;
        loop {
            match self.lines.recv_timeout(INTERRUPT_AGAIN) {
                Ok(line) => said.push(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(_) if start.elapsed() < PATIENCE => self.signal(libc::SIGINT)?,
                Err(RecvTimeoutError::Timeout) => bail!("`{}` does not exit", self.command),
            }
        }
        let status = self.child.wait()?;
        ensure!(status.success(), "`{}` ended with {status}\n{}", self.command, said.join("\n"));
        Ok((start.elapsed(), said))
    }

    /// Of all its threads, ended ones too. /proc has the same figure, but only in ticks of 10 ms.
    pub fn cpu_ns(&self) -> Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the local that it is given.
        let read = unsafe {
            libc::clock_getcpuclockid(self.pid() as i32, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(read, "cannot read the CPU time of `{}`", self.command);
        Ok(time.tv_sec as f64 * 1e9 + time.tv_nsec as f64)
    }

    /// `key` is one of /proc's, such as `VmRSS`.
    pub fn memory_mib(&self, key: &str) -> Result<f64> {
        field_mib(&fs::read_to_string(format!("/proc/{}/status", self.pid()))?, key)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How fast `total` grows, per second, in each of `windows` spans of time.
pub fn growth(
    windows: usize,
    window: Duration,
    total: impl Fn() -> Result<f64>,
) -> Result<Vec<f64>> {
    let one = |_| {
        let (start, before) = (Instant::now(), total()?);
        thread::sleep(window);
        Ok((total()? - before) / start.elapsed().as_secs_f64())
    };
    (0..windows).map(one).collect()
}
