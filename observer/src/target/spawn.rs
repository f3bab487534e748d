//! Starting a command that waits, before its first instruction, until probes are attached.

use std::{
    env,
    ffi::OsString,
    io::{self, PipeWriter, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    thread::{self, JoinHandle},
};

use super::{Error, Invocation, User};
use crate::record::Pid;

/// A child between fork and exec. If this is dropped, or we die, the command never starts.
pub(crate) struct Held {
    pub pid: Pid,
    pub invocation: Invocation,
    gate: PipeWriter,
    /// `Command::spawn` returns only after the exec.
    spawner: JoinHandle<io::Result<Child>>,
}

impl Held {
    /// `streams` take the place of our standard output and error.
    pub fn spawn(
        words: &[OsString],
        user: Option<User>,
        variable: (&str, &Path),
        streams: Option<[OwnedFd; 2]>,
    ) -> Result<Self, Error> {
        let name = Path::new(&words[0]);
        let mut command = Command::new(name);
        command.args(&words[1..]).envs(user.iter().flat_map(|user| user.environment.clone()));
        command.env(variable.0, variable.1);
        if let Some([output, error]) = streams {
            command.stdout(output).stderr(error);
        }
        Self::fork(command, words, user)
            .map_err(|cause| Error::Command { program: name.into(), cause })
    }

    fn fork(mut command: Command, words: &[OsString], user: Option<User>) -> io::Result<Self> {
        let text = |it: &OsString| it.to_string_lossy().into_owned();
        let invocation = Invocation {
            program: find_program(command.get_program().as_ref())?,
            arguments: words.iter().map(text).collect(),
            environment: env::vars_os().map(|(key, it)| text(&key) + "=" + &text(&it)).collect(),
            directory: env::current_dir().unwrap_or_default(),
        };
        let (mut pid_reader, mut pid_writer) = io::pipe()?;
        let (mut gate_reader, gate) = io::pipe()?;
        let gate_descriptor = gate.as_raw_fd();
        let wait = move || {
            // SAFETY: the child's copy of the descriptor has no other owner that will run.
            unsafe { libc::close(gate_descriptor) };
            pid_writer.write_all(&std::process::id().to_ne_bytes())?;
            if gate_reader.read_exact(&mut [0]).is_err() {
                // SAFETY: leaves at once, running nothing of the parent's.
                unsafe { libc::_exit(1) };
            }
            // SAFETY: an all-zero set is empty. The observer blocks the signals that it reads.
            unsafe {
                libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut())
            };
            super::access::withhold()?;
            user.as_ref().map_or(Ok(()), become_user)
        };
        // SAFETY: the closure only makes system calls, and does not allocate.
        unsafe { command.pre_exec(wait) };
        let spawner = thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        if let Err(cause) = pid_reader.read_exact(&mut pid) {
            return Err(spawner.join().ok().and_then(Result::err).unwrap_or(cause));
        }
        Ok(Self { pid: Pid(u32::from_ne_bytes(pid)), invocation, gate, spawner })
    }

    pub fn release(mut self) -> Result<Child, Error> {
        let started = self.gate.write_all(&[0]).and_then(|()| {
            self.spawner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        started.map_err(|cause| Error::Command { program: self.invocation.program, cause })
    }
}

fn become_user(user: &User) -> io::Result<()> {
    // SAFETY: the list is as long as stated.
    let failed = unsafe {
        libc::setgroups(user.groups.len(), user.groups.as_ptr()) != 0
            || libc::setgid(user.gid) != 0
            || libc::setuid(user.uid) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn find_program(name: &Path) -> io::Result<PathBuf> {
    if name.components().count() > 1 {
        rustix::fs::access(name, rustix::fs::Access::EXEC_OK)?;
        return name.canonicalize();
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let found = env::split_paths(&folders).map(|it| it.join(name)).find(|it| it.is_file());
    found
        .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "command not found"))?
        .canonicalize()
}
