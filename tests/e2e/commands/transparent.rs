//! A command of ours cannot tell that we are there, and neither can its caller.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use crate::harness::*;

pub const COUNTER: &str = "workloads/count_signals.c";
/// Far longer than a signal is held before it is passed on.
const SECOND_COPY: Duration = Duration::from_millis(400);

/// The signals that the counter has had, once it has had one and there was time for another. What
/// started it goes on only then, if it was stopped: two signals that are pending together are one.
pub fn counted(mut job: Running) -> Vec<i32> {
    job.wait_for("signal ");
    kill(job.pid().into(), libc::SIGCONT);
    sleep(SECOND_COPY);
    let said = job.finish().stderr;
    said.lines().filter_map(|line| line.strip_prefix("signal ")?.trim().parse().ok()).collect()
}

fn bed_with_counter() -> TestBed {
    let bed = TestBed::new();
    RunOutput::of(bed.command(&["cc", "-o", "counter"]).arg(source(COUNTER))).ok();
    bed
}

/// A negative pid is a group.
fn kill(pid: i64, signal: i32) {
    // SAFETY: it takes numbers.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

fn children(pid: u32) -> Vec<i64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|child| child.parse().unwrap()).collect()
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/status", pid.trim()))
        .is_ok_and(|status| !status.contains("zombie"))
}

/// A line of bash, in which `$0` is the observer.
fn bash(bed: &TestBed, line: &str) -> std::process::Command {
    let mut command = bed.command(&["env", "--default-signal=INT", "bash", "-c", line]);
    command.arg(&*OBSERVER).process_group(0);
    command
}

#[test]
fn a_signal_arrives_once_whether_it_is_sent_to_us_to_the_group_or_to_each_process() {
    let bed = bed_with_counter();
    let mut command = bed.runner("--no-ebpf", &["./counter"]);
    let mut job = Running::until("ready", command.process_group(0));
    let pid = i64::from(job.pid());
    // The thread that forked the command hands it to another.
    sleep(SECOND_COPY);
    let each = [vec![pid], children(job.pid())].concat();
    // As `pidof` and `killall` find them.
    let program = |pid: &i64| fs::read_link(format!("/proc/{pid}/exe")).unwrap();
    let by_program =
        Vec::from_iter(each.iter().copied().filter(|other| program(other) == program(&pid)));
    let steps = [
        (by_program, libc::SIGHUP),
        (vec![-pid], libc::SIGTERM),
        (vec![pid], libc::SIGTERM),
        (each, libc::SIGUSR1),
        (vec![-pid], libc::SIGALRM),
        (vec![pid], libc::SIGXCPU),
    ];
    for (targets, signal) in &steps {
        for &target in targets {
            kill(target, *signal);
        }
        job.wait_for("signal ");
        sleep(SECOND_COPY);
    }
    kill(pid, libc::SIGRTMIN() + 3);
    let sent = steps.iter().map(|step| step.1).chain([libc::SIGRTMIN() + 3]);
    assert_eq!(counted(job), Vec::from_iter(sent));
}

#[test]
fn the_groups_signal_is_not_repeated_by_an_observer_that_wakes_late() {
    let bed = bed_with_counter();
    let job = Running::until("ready", bed.runner("--no-ebpf", &["./counter"]).process_group(0));
    job.stop();
    kill(-i64::from(job.pid()), libc::SIGTERM);
    assert_eq!(counted(job), [libc::SIGTERM]);
}

#[test]
fn a_command_that_has_left_the_group_still_gets_its_signal() {
    let bed = bed_with_counter();
    let mut command = bed.runner("--no-ebpf", &["setsid", "./counter"]);
    let job = Running::until("ready", command.process_group(0));
    kill(-i64::from(job.pid()), libc::SIGTERM);
    assert_eq!(counted(job), [libc::SIGTERM]);
}

#[test]
fn a_signal_from_the_command_to_its_parent_does_not_come_back() {
    let output =
        TestBed::new().run("--no-ebpf", &["sh", "-c", "kill -USR1 $PPID; sleep 0.4; exit 3"]);
    assert_eq!(output.code, Some(3));
}

#[test]
fn a_server_gets_no_second_sigterm_after_its_groups() {
    let bed = bed_with_counter();
    let mut command = bed.server("--no-ebpf", &["./counter".into()]);
    let job = Running::until("ready", command.process_group(0));
    kill(-i64::from(job.pid()), libc::SIGTERM);
    assert_eq!(counted(job), [libc::SIGTERM]);
}

#[test]
fn ignored_and_blocked_signals_stay_so() {
    let bed = TestBed::new();
    for options in ["", "--ignore-signal=PIPE,CHLD,XFSZ,HUP --block-signal=USR1,ALRM"] {
        let [plain, observed] = ["", r#""$0" run --no-ebpf --"#].map(|run| {
            let line = format!("env {options} {run} env --list-signal-handling true");
            let said = RunOutput::of(&mut bash(&bed, &line)).ok().stderr;
            let lines =
                said.lines().filter(|line| line.ends_with("IGNORE") || line.ends_with("BLOCK"));
            Vec::from_iter(lines.map(String::from))
        });
        assert!(observed == plain && (options.is_empty() || plain.len() >= 6), "{observed:?}");
    }
}

#[test]
fn each_run_of_compare_has_the_callers_priority_and_limits() {
    let bed = TestBed::new();
    let line = r#"ulimit -Sn 500; show='echo $(nice) $(ulimit -n) >> seen'; sh -c "$show"
        "$0" compare --no-ebpf --runs 2 --wait-quiet off --noise 99% --a "$show" --b "$show""#;
    RunOutput::of(&mut bash(&bed, line));
    let seen = fs::read_to_string(bed.path("seen")).unwrap();
    let lines = Vec::from_iter(seen.lines());
    assert!(lines.len() >= 5 && lines.iter().all(|line| *line == lines[0]), "{seen}");
}

#[test]
fn ctrl_c_stops_a_shells_loop() {
    let job = "echo ready >&2; exec sleep 5";
    for command in [
        format!("run --no-ebpf -- sh -c '{job}'"),
        format!("serve --no-ebpf -- sh -c '{job}'"),
        format!("compare --no-ebpf --wait-quiet off --a '{job}' --b true"),
    ] {
        let bed = TestBed::new();
        let line = format!(r#"for _ in 1; do "$0" {command}; echo went on; done"#);
        let shell = Running::until("ready", &mut bash(&bed, &line));
        kill(-i64::from(shell.pid()), libc::SIGINT);
        assert!(!shell.finish().stdout.contains("went on"), "{command}");
        assert_eq!(bed.payload()["status"], "completed");
    }
}

#[test]
fn we_die_of_the_signal_that_the_command_died_of() {
    let bed = TestBed::new();
    for (line, end) in [("kill -SEGV $$", (None, Some(11))), ("exit 139", (Some(139), None))] {
        let mut command = bed.runner("--no-ebpf", &["sh", "-c", &format!("ulimit -c 0; {line}")]);
        let status = command.stderr(Stdio::null()).status().unwrap();
        assert_eq!((status.code(), status.signal()), end);
    }
}

#[test]
fn with_the_output_disk_full_the_command_runs_and_its_session_is_kept_elsewhere() {
    let bed = TestBed::new();
    let setup = "mkdir disk spare && mount -t tmpfs -o size=64K none disk && \
                 ! cat /dev/zero > disk/filler";
    let space = Namespace::mounts(&bed, setup, "");
    let run = |spare| {
        let mut command = space.observer("run --no-ebpf --out disk/out -- sh -c");
        let output = RunOutput::of(command.arg("exit 7").env("TMPDIR", bed.path(spare)));
        assert!(output.code == Some(7) && output.stderr.contains("No space left"), "{output:?}");
        output.stderr
    };
    assert!(run("spare").contains(&format!("the report is {}", bed.path("spare"))));
    assert!(run("disk").contains("runs unobserved"));
}

#[test]
fn under_a_limit_on_file_size_the_command_can_mark_and_its_exit_code_is_ours() {
    let marks = r#"for n in $(seq 300); do printf "%99s\n" a >> $STORMLOG_MARKERS; done"#;
    for blocks in [0, 8] {
        let line = format!(r#"ulimit -f {blocks}; "$0" run -- sh -c '{marks}; exit 7'"#);
        let bed = TestBed::new();
        let output = RunOutput::of(
            bash(&bed, &line).env_remove("LD_LIBRARY_PATH").env("TMPDIR", bed.path("")),
        );
        assert_eq!(output.code, Some(7), "{output:?}");
    }
    // The file is cut short before it reaches a larger limit.
    let line = r#"ulimit -f 1024; "$0" run --no-ebpf -- sh -ec 'for n in 1 2 3 4; do
        yes "$(printf %999s)" | head -c 400000 >> $STORMLOG_MARKERS
        for _ in $(seq 100); do [ -s $STORMLOG_MARKERS ] || break; sleep 0.05; done; done'"#;
    RunOutput::of(bash(&TestBed::new(), line).env_remove("LD_LIBRARY_PATH")).ok();
}

#[test]
fn a_killed_serve_or_compare_leaves_no_process_and_no_file() {
    // One child has lost its parent, and the other its environment.
    let job = r#"(sleep 60 & echo $! >> pids); env -i sleep 60 & echo $! >> pids; echo $$ >> pids
        echo "$STORMLOG_MARKERS" > path; echo ready >&2; wait"#;
    for arguments in ["serve --no-ebpf -- sh -c", "compare --no-ebpf --wait-quiet off --b true --a"]
    {
        let bed = TestBed::new();
        drop(Running::until("ready", bed.observer(arguments).arg(job)));
        let [pids, path] = ["pids", "path"].map(|file| fs::read_to_string(bed.path(file)).unwrap());
        eventually("the file has gone", || !Path::new(path.trim()).exists());
        assert_eq!(pids.lines().map(is_alive).collect::<Vec<_>>(), [false; 3], "{arguments}");
    }
}
