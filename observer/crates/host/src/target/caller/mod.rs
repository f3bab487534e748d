//! Whoever started us, and what a command would have inherited from them without us in between.

mod environment;
mod inherited;
mod sudo;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, io};

use rustix::fs::{Access, AtFlags, CWD, accessat};

use self::environment::Environment;
use self::inherited::InheritedSettings;
use self::sudo::Sudo;
use super::{Credentials, User};

/// Where `execvp` looks if there is no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

pub struct Caller {
    /// Set under sudo, unless root called it.
    pub user: Option<User>,
    /// The pid of our parent, if that is sudo.
    pub sudo_pid: Option<u32>,
    /// Whether sudo took variables away that cannot be had back.
    pub has_lost_variables: bool,
    /// The environment for commands, and for the API key of their server. Under sudo, it was chosen
    /// by someone with fewer rights than ours.
    environment: Environment,
    inherited: InheritedSettings,
}

impl User {
    /// The user who called `sudo` to start us, unless that was root.
    pub fn behind_sudo() -> Option<Self> {
        Caller::get().user.clone()
    }
}

impl Caller {
    /// The caller, which is worked out at the first call.
    pub fn get() -> &'static Self {
        static CALLER: LazyLock<Caller> = LazyLock::new(Caller::find);
        &CALLER
    }

    fn find() -> Self {
        let mut environment = Environment::from_iter(env::vars_os());
        let mut inherited = InheritedSettings::at_start();
        let Some((uid, gid)) = sudo::caller_ids() else {
            let (user, sudo_pid, has_lost_variables) = Default::default();
            return Self { user, sudo_pid, has_lost_variables, environment, inherited };
        };
        let (user, sudo) = ((uid != 0).then(|| User::of(uid, gid)), Sudo::find(uid));
        let is_direct = sudo::ran_us_directly();
        match &sudo {
            Some(sudo) => {
                environment = environment::restore(sudo, environment, is_direct);
                if let Some(parent) = &sudo.parent {
                    inherited.undo_sudo(parent);
                }
            }
            None => environment.extend(user.iter().flat_map(|user| user.variables.clone())),
        }
        let has_lost_variables = sudo.is_none() && is_direct;
        let sudo_pid = sudo.map(|sudo| sudo.pid).filter(|&pid| pid == parent_id());
        Self { user, sudo_pid, has_lost_variables, environment, inherited }
    }

    /// Each variable as `NAME=value`.
    pub fn variables(&self) -> Vec<String> {
        let entry = |(name, value): (&OsString, &OsString)| {
            format!("{}={}", name.display(), value.display())
        };
        self.environment.iter().map(entry).collect()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        Some(self.environment.get(OsStr::new(name))?.to_str()?.into())
    }

    /// A program that runs as if the caller had started it.
    pub fn command(&'static self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.adopt(&mut command);
        command
    }

    /// The environment takes effect at the exec, and so after privilege has been dropped.
    pub(super) fn adopt(&'static self, command: &mut Command) {
        command.env_clear().envs(&self.environment);
        let become_caller = || {
            super::access::drop_observer_capabilities()?;
            self.user.as_ref().map_or(Ok(()), User::assume)?;
            self.inherited.apply();
            Ok(())
        };
        // SAFETY: the closure only makes system calls, and does not allocate.
        unsafe { command.pre_exec(become_caller) };
    }

    /// The file that the caller would run by this name. It is looked for with their rights.
    pub fn find_program(&self, name: &Path) -> io::Result<PathBuf> {
        let folders = self.environment.get(OsStr::new("PATH"));
        let find = || find_program(name, folders.map_or(DEFAULT_PATH.as_ref(), |folders| folders));
        match &self.user {
            Some(user) => Credentials::from(user).lend(find)?,
            None => find(),
        }
    }
}

fn find_program(name: &Path, folders: &OsStr) -> io::Result<PathBuf> {
    let check = |path: &Path| accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS);
    if name.components().count() > 1 {
        check(name)?;
        return name.canonicalize();
    }
    let mut paths = env::split_paths(folders).map(|folder| folder.join(name));
    let found = paths.find(|path| path.is_file() && check(path).is_ok());
    found
        .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "command not found"))?
        .canonicalize()
}
