//! Who may do what: sudo, planted links, and the least capabilities.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::commands::NOBODY;
use crate::harness::*;

const STRANGER: u32 = 4242;
const WORK: [&str; 3] = ["alloc a 1M", "launch 5", "tally"];

/// A folder that any user can write to, with the observer, the scripted workload and the driver.
struct SharedFolder(tempfile::TempDir);

impl SharedFolder {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
        for (from, name) in [
            (OBSERVER.clone(), "observer"),
            (sim("bin/script").into(), "script"),
            (sim("lib/libcuda.so.1").into(), "libcuda.so.1"),
        ] {
            fs::copy(from, dir.path().join(name)).unwrap();
        }
        Self(dir)
    }

    /// `line` is split at spaces.
    fn command(&self, line: &str) -> Command {
        let words = behind(line, Vec::new());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(self.0.path()).env_remove("SUDO_UID");
        command.env("LD_LIBRARY_PATH", self.0.path());
        command
    }

    fn as_user(&self, uid: u32, capabilities: &str, line: &str) -> Command {
        self.command(&format!(
            "setpriv --reuid={uid} --regid={uid} --clear-groups \
             --inh-caps={capabilities} --ambient-caps={capabilities} {line}"
        ))
    }

    fn payload(&self) -> Value {
        RunOutput::of(&mut self.command("./observer analyze --json")).ok().json()["payload"].take()
    }

    /// Observes a rank of `owner`'s as nobody. Gives its tally, and what the observer said.
    fn attach(&self, owner: u32, capabilities: &str) -> (Value, RunOutput) {
        let mut job = self.as_user(owner, "-all", "env RANK=1 WORLD_SIZE=2 ./script load ready");
        let target = Running::until("ready", job.args(WORK));
        let line = format!("./observer --pid {}", target.pid());
        let observer = Running::until("observing", &mut self.as_user(NOBODY, capabilities, &line));
        (target.finish().ok().json(), observer.finish().ok())
    }
}

fn assert_private(out: &Path, uid: u32) {
    let files = files_under(out);
    assert!(files.len() >= 6, "{files:?}");
    for path in files
        .iter()
        .flat_map(|file| file.ancestors().take_while(|ancestor| ancestor.starts_with(out)))
    {
        let file = path.metadata().unwrap();
        assert_eq!((file.uid(), file.gid(), file.mode() & 0o077), (uid, uid, 0), "{path:?}");
    }
}

#[test]
fn under_sudo_the_command_runs_as_the_user_who_alone_can_read_the_artifacts() {
    let shared = SharedFolder::new();
    let sudo = format!("env SUDO_UID={NOBODY} SUDO_GID={NOBODY} sh -c");
    let line = r#"umask 0; exec ./observer run -- sh -c 'cat /proc/self/status; echo "$USER"'"#;
    let said = RunOutput::of(shared.command(&sudo).arg(line)).ok().stdout;
    let ids = format!("\t{NOBODY}").repeat(4);
    let groups = format!("Groups:\t{NOBODY} ");
    let no_capabilities = format!("CapPrm:\t{:016}", 0);
    for line in
        [format!("Uid:{ids}"), format!("Gid:{ids}"), groups, no_capabilities, "nobody".into()]
    {
        assert!(said.lines().any(|printed| printed == line), "no {line:?} in {said}");
    }
    assert_private(&shared.0.path().join("stormlog-out"), NOBODY);
    RunOutput::of(&mut shared.as_user(NOBODY, "-all", "./observer analyze")).ok();
    assert_eq!(
        RunOutput::of(&mut shared.as_user(STRANGER, "-all", "./observer analyze")).code,
        Some(5)
    );

    let tally = RunOutput::of(
        shared.command(&sudo).args([r#"./observer run -- ./script "$@""#, "sh"]).args(WORK),
    );
    assert_totals(&shared.payload(), &tally.ok().json());
}

#[test]
fn root_follows_no_link_that_another_user_planted() {
    let bed = TestBed::new();
    let (folder, file) = (bed.path("precious"), bed.path("precious/file"));
    fs::create_dir(&folder).unwrap();
    fs::write(&file, "kept").unwrap();
    let planted = [
        ("", &folder),
        ("/observe", &folder),
        ("/observe/0ld-session", &folder),
        ("/observe/lock", &file),
        ("/manifest.json", &file),
        ("/manifest.json.tmp", &file),
        ("/stormlog_attachments.json", &file),
        ("/segment-000001.jsonl", &file),
    ];
    for (case, (name, target)) in planted.into_iter().enumerate() {
        let link = bed.path(&format!("out{case}{name}"));
        if !name.is_empty() {
            let parent = Path::new(&link).parent().unwrap();
            fs::create_dir_all(parent).unwrap();
            chown(parent, Some(STRANGER), None).unwrap();
        }
        symlink(target, &link).unwrap();
        lchown(&link, Some(STRANGER), None).unwrap();
        let mut command =
            bed.runner(&format!("--no-ebpf --max-age 1ms --out out{case}"), &["true"]);
        let output =
            RunOutput::of(command.env("SUDO_UID", NOBODY.to_string()).env("SUDO_GID", "0"));
        let is_refused =
            output.code == Some(1) && output.stderr.contains(&format!("out{case}{name}"));
        assert!(is_refused || (output.code == Some(0) && case > 1), "{name}: {output:?}");
        assert_eq!(files_under(&folder), [Path::new(&file)], "{name}");
        assert_eq!(fs::read_to_string(&file).unwrap(), "kept", "{name}");
        assert_eq!(
            [&folder, &file].map(|path| fs::metadata(path).unwrap().uid()),
            [0, 0],
            "{name}"
        );
    }
}

#[test]
fn bpf_and_perfmon_are_enough_for_ones_own_processes() {
    let shared = SharedFolder::new();
    let output = RunOutput::of(
        shared.as_user(NOBODY, "+bpf,+perfmon", "./observer run -- ./script").args(WORK),
    );
    assert_totals(&shared.payload(), &output.ok().json());
    let (tally, output) = shared.attach(NOBODY, "+bpf,+perfmon");
    assert_totals(&shared.payload(), &tally);
    assert!(!output.stderr.contains("warning"), "{output:?}");
    assert_private(&shared.0.path().join("stormlog-out"), NOBODY);
}

#[test]
fn a_missing_capability_is_named() {
    let shared = SharedFolder::new();
    for (held, missing) in [("+bpf", "lacks CAP_PERFMON;"), ("+perfmon", "lacks CAP_BPF;")] {
        let observer = |line| RunOutput::of(&mut shared.as_user(NOBODY, held, line)).ok();
        assert!(observer("./observer run -- true").stderr.contains(missing), "{held}");
        assert_eq!(shared.payload()["coverage"]["ebpf"], false);
        assert!(observer("./observer check").stdout.contains(missing), "{held}");
    }
}

#[test]
fn another_users_process_takes_ptrace_and_dac_read_search_too() {
    let shared = SharedFolder::new();
    let (tally, output) = shared.attach(STRANGER, "+bpf,+perfmon,+sys_ptrace,+dac_read_search");
    let payload = shared.payload();
    assert_totals(&payload, &tally);
    assert!(
        payload["processes"][0]["rank"] == 1 && !output.stderr.contains("warning"),
        "{output:?}"
    );

    let (tally, output) = shared.attach(STRANGER, "+bpf,+perfmon,+sys_ptrace");
    let payload = shared.payload();
    assert_totals(&payload, &tally);
    assert!(payload["processes"][0]["rank"].is_null());
    assert!(output.stderr.contains("lacks CAP_DAC_READ_SEARCH;"), "{output:?}");

    let (_, output) = shared.attach(STRANGER, "+bpf,+perfmon,+dac_read_search");
    let payload = shared.payload();
    assert!(payload["processes"][0]["launches"].is_null(), "unknown is not 0");
    assert!(output.stderr.contains("lacks CAP_SYS_PTRACE;"), "{output:?}");
    assert!(payload["coverage"]["sources"].to_string().contains("CAP_SYS_PTRACE"));
}

#[test]
fn where_perf_links_take_sys_admin_the_gap_says_so() {
    let shared = SharedFolder::new();
    let observe = |capabilities| {
        // Without its main thread, a process needs perf links on any kernel.
        let mut job = shared.as_user(NOBODY, "-all", "./script load leave-main ready");
        let target = Running::until("ready", job.args(WORK));
        target.wait_for_state('Z');
        let line = format!("./observer --pid {}", target.pid());
        let observer =
            Running::until("observing", &mut shared.as_user(NOBODY, capabilities, &line));
        let tally = target.finish().ok().json();
        observer.finish().ok();
        (shared.payload(), tally)
    };
    let names_sys_admin =
        |payload: &Value| payload["coverage"].to_string().contains("lacks CAP_SYS_ADMIN;");

    // The kernel decides whether the calls are counted. The gap is there exactly if they are not.
    let (payload, tally) = observe("+bpf,+perfmon");
    let is_counted = !process(&payload, &tally["pid"])["launches"].is_null();
    assert_eq!(names_sys_admin(&payload), !is_counted, "{payload:#}");
    if is_counted {
        assert_totals(&payload, &tally);
    }

    // The capability that the gap names is all that was missing.
    let (payload, tally) = observe("+bpf,+perfmon,+sys_admin");
    assert_totals(&payload, &tally);
    assert!(!names_sys_admin(&payload), "{payload:#}");
}

#[test]
fn the_command_does_not_inherit_the_observers_capabilities() {
    let held = "+bpf,+perfmon,+sys_ptrace,+dac_read_search,+ipc_lock";
    let line = "./observer run -- grep -E Cap(Inh|Prm|Eff|Amb) /proc/self/status";
    let said = RunOutput::of(&mut SharedFolder::new().as_user(NOBODY, held, line)).ok().stdout;
    // RDMA needs this one, and the observer does not.
    let ipc_lock = format!("{:016x}", 1 << 14);
    assert_eq!(said.lines().filter(|line| line.ends_with(&ipc_lock)).count(), 4, "{said}");
}

#[test]
fn no_ebpf_loads_nothing_into_the_kernel() {
    let bed = TestBed::new();
    for (options, code) in [("--no-ebpf", Some(0)), ("", Some(128 + libc::SIGSYS))] {
        let mut command = bed.runner(options, &script(&WORK));
        forbid_loading(&mut command, libc::SECCOMP_RET_KILL_PROCESS);
        assert_eq!(RunOutput::of(&mut command).code, code, "{options}");
    }
    assert_eq!(bed.payload()["status"], "completed");
}
