//! The machine on which a guide is followed.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::page::GuideCommand;
use crate::harness::*;
use crate::{asset, real_bed};

/// Only there so that a guide which would hang fails instead.
const TIME_LIMIT: &str = "3m";

/// An ordinary user with sudo, whose shell is in a copy of `tests/guides` and has the observer,
/// PyTorch and llama.cpp on its `PATH`. The shell has a cgroup of its own, and only loopback.
pub struct Reader {
    node: TestNode,
    has_gpu: bool,
}

pub struct CommandOutcome {
    /// `None` if the command did not end, or an earlier one had the wrong code.
    pub exit_code: Option<i32>,
    /// Standard output and error. For a command in the background, all up to the guide's end.
    pub printed: String,
}

impl Reader {
    pub fn without_gpu() -> Self {
        Self { node: TestNode::new(real_bed()), has_gpu: false }
    }

    pub fn simulated_gpu() -> Self {
        Self { node: TestNode::new(real_bed()), has_gpu: true }
    }

    /// Types the commands into one shell, and stops at the first wrong exit code.
    pub fn run<'a>(&self, commands: impl Iterator<Item = &'a GuideCommand>) -> Vec<CommandOutcome> {
        let mut script = String::from("set -o pipefail\n");
        let mut count = 0;
        for GuideCommand { line, exit_code } in commands {
            let (line, log) = (self.confined(line), format!("/srv/log/{count}"));
            script += &format!("{{ {line}\n}} > {log}.out 2>&1\n");
            script += &format!("echo $? > {log}.code; [ $(< {log}.code) = {exit_code} ] || exit\n");
            count += 1;
        }
        let home = self.furnish_home();
        fs::write(self.node.path("guide.sh"), script).unwrap();
        let shell = home.shell(Namespace::USER, ". ./profile; . ../guide.sh");
        let shell = [shell.get_program()].into_iter().chain(shell.get_args());

        // torchrun listens on every interface, and the guides name fixed ports.
        let isolate = r#"ip link set lo up && hostname node1 && exec "$@""#;
        let start = ["timeout", TIME_LIMIT, "unshare", "--net", "--uts", "sh", "-c", isolate, "sh"];
        let words =
            start.into_iter().chain(shell.map(|word| word.to_str().unwrap())).map(String::from);
        let output = RunOutput::of(&mut self.node.job_command(words.collect()));
        eprint!("{}", output.stderr);

        let read = |name: String| fs::read_to_string(self.node.path(&name)).unwrap_or_default();
        let outcome = |index| CommandOutcome {
            exit_code: read(format!("log/{index}.code")).trim().parse().ok(),
            printed: read(format!("log/{index}.out")),
        };
        (0..count).map(outcome).collect()
    }

    /// The only change to a command: an agent must not observe the machine's other jobs.
    fn confined(&self, line: &str) -> String {
        let agent = "stormlog-observe agent";
        let is_plain = line.matches(" agent").count() == line.matches(agent).count();
        assert!(is_plain, "write `{agent}`, so that the test can confine it: {line}");
        line.replace(agent, &format!("{agent} --cgroup {}", self.node.cgroup.path()))
    }

    /// The bed, as the user's home in `/srv`.
    fn furnish_home(&self) -> Namespace<'_> {
        let bed = &self.node;
        let folders = ["torch", "llama", "model"].map(|name| (name, asset(name)));
        let mut folders = Vec::from_iter(folders.iter().map(|(name, path)| (*name, path.as_str())));
        let simulator = sim("lib");
        folders.push(("driver", &simulator));
        let home = Namespace::with_sudo(bed, &folders);

        // Not the whole folder, which may hold the sessions of someone who followed a guide there.
        let copy =
            r#"mkdir guides log && cp -r "$0"/*.py "$0"/gpu-oom guides && chown -R $1 guides log"#;
        let user = Namespace::USER.to_string();
        RunOutput::of(&mut bed.command(&["sh", "-c", copy, &source("guides"), &user])).ok();
        symlink("/srv/model/smollm2.gguf", bed.path("guides/model.gguf")).unwrap();
        symlink("/srv/llama/bin/llama-server", bed.path("bin/llama-server")).unwrap();
        // The asset's own launcher names its interpreter by a path that this user cannot reach.
        let torchrun = "#!/bin/sh\nexec python -m torch.distributed.run \"$@\"\n";
        fs::write(bed.path("bin/torchrun"), torchrun).unwrap();
        fs::set_permissions(bed.path("bin/torchrun"), Permissions::from_mode(0o755)).unwrap();

        // torchrun's ranks look for each other under the host's name.
        fs::write(bed.path("hosts"), "127.0.0.1 localhost node1\n").unwrap();
        RunOutput::of(&mut home.command(&["mount", "--bind", "hosts", "/etc/hosts"])).ok();

        // A real driver is there for root and user alike, so sudo sets these variables too.
        let mut variables = String::from("export GLOO_SOCKET_IFNAME=lo\n");
        if self.has_gpu {
            variables += "export LD_LIBRARY_PATH=/srv/driver\nexport SIMGPU_DIR=/srv/log\n";
            // Like a real driver, it takes longer to start than the agent takes to attach.
            variables += "export SIMGPU_INIT_MS=500\n";
        }
        fs::write(bed.path("variables"), variables).unwrap();
        let mut sudoers = fs::File::options().append(true).open(bed.path("sudoers")).unwrap();
        writeln!(sudoers, "Defaults env_file=/srv/variables, secure_path=/srv/bin:/usr/bin:/bin")
            .unwrap();
        let profile = ". ./variables; PATH=/srv/bin:/srv/torch/bin:$PATH; cd guides";
        fs::write(bed.path("profile"), profile).unwrap();
        home
    }
}

/// Ends whatever a guide that failed has left running.
impl Drop for Reader {
    fn drop(&mut self) {
        let members = Path::new(&self.node.cgroup.path()).join("cgroup.procs");
        eventually("the guide's processes have ended", || {
            let pids = fs::read_to_string(&members).unwrap();
            for pid in pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().unwrap())) {
                let _ = kill_process(pid, Signal::KILL);
            }
            pids.is_empty()
        });
    }
}
