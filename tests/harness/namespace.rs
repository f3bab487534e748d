//! Namespaces of a test's own. What is mounted or started in one ends with it.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use super::{OBSERVER, Running, TestBed};

pub struct Namespace<'a> {
    bed: &'a TestBed,
    holder: Running,
    has_pids: bool,
}

impl<'a> Namespace<'a> {
    /// The ordinary user of [`Self::with_sudo`].
    pub const USER: u32 = 4321;

    /// A mount namespace with a user who may call sudo, which is set up as on Debian. Their home
    /// is the bed, as `/srv`. It has the observer in `bin`, and each of `folders` under its name.
    pub fn with_sudo(bed: &'a TestBed, folders: &[(&str, &str)]) -> Self {
        let user = Self::USER;
        let passwd = fs::read_to_string("/etc/passwd").unwrap();
        fs::write(bed.path("passwd"), format!("ann:*:{user}:{user}::/srv:/bin/sh\n{passwd}"))
            .unwrap();
        let sudoers = "Defaults env_reset, use_pty, !fqdn, !syslog, secure_path=/usr/sbin:/usr/bin:/bin\n\
                       root, ann ALL=(ALL) NOPASSWD: ALL\n";
        fs::write(bed.path("sudoers"), sudoers).unwrap();
        let mut setup = format!(
            "command -v sudo >&2 && chmod 644 passwd && chmod 440 sudoers && \
             mount --bind passwd /etc/passwd && mount --bind sudoers /etc/sudoers && \
             mkdir bin && chown {user} . bin && touch bin/stormlog-observe && \
             mount --bind '{}' bin/stormlog-observe",
            OBSERVER.display()
        );
        for (name, path) in folders {
            setup += &format!(" && mkdir {name} && mount --bind -o ro '{path}' {name}");
        }
        Self::mounts(bed, &(setup + " && mount --rbind . /srv && cd /srv"), "")
    }

    /// A line of bash in that home, with the variables of a fresh login.
    pub fn shell(&self, uid: u32, line: &str) -> Command {
        let start = format!(
            "setpriv --reuid={uid} --regid={uid} --clear-groups env -i --default-signal=INT \
             HOME=/srv SHELL=/bin/bash PATH=/srv/bin:/usr/bin:/bin bash --norc -c"
        );
        self.command(&Vec::from_iter(start.split_whitespace().chain([line])))
    }

    /// A mount namespace, in which `setup` has run. `cleanup` runs if the test's process dies.
    pub fn mounts(bed: &'a TestBed, setup: &str, cleanup: &str) -> Self {
        // An interrupt or a timeout reaches the test's whole process group.
        let line = format!("trap '' INT TERM; {setup} && echo ready >&2 && read _; {cleanup}");
        Self { bed, holder: bed.start(&["unshare", "--mount", "sh", "-c", &line]), has_pids: false }
    }

    /// A pid namespace with its own `/proc`, as in a container.
    pub fn pids(bed: &'a TestBed) -> Self {
        let line = "echo ready >&2; read _";
        let words = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", line];
        Self { bed, holder: bed.start(&words), has_pids: true }
    }

    /// The way to one of its files from outside.
    pub fn reach(&self, path: &str) -> String {
        format!("/proc/{}/root{path}", self.holder.pid())
    }

    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let own = format!("/proc/{}", self.holder.pid());
        let mut command = self.bed.command(&["nsenter"]);
        command.args([format!("--mount={own}/ns/mnt"), format!("--wd={own}/cwd")]);
        command.args(self.has_pids.then(|| format!("--pid={own}/ns/pid_for_children")));
        command.args(words);
        command
    }

    /// `arguments` are split at spaces.
    pub fn observer(&self, arguments: &str) -> Command {
        let mut command = self.command(&[&*OBSERVER]);
        command.args(arguments.split_whitespace());
        command
    }

    /// Starts a workload, waits until it is ready, and gives its pid in here.
    pub fn start(&self, words: &[String]) -> (Running, u32) {
        let mut command = self.command(&["sh", "-c", r#"echo $$ > pid && exec "$@""#, "sh"]);
        let running = Running::until("ready", command.args(words));
        (running, fs::read_to_string(self.bed.path("pid")).unwrap().trim().parse().unwrap())
    }
}
