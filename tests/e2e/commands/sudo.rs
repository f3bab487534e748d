//! Real sudo, called by an ordinary user.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use super::transparent::{COUNTER, counted};
use crate::harness::*;

const USER: u32 = Namespace::USER;
const RUN: &str = r#""$(which stormlog-observe)" run --no-ebpf"#;
/// sudo drops or replaces each of these.
const EXPORTS: &str = r#"export CUDA_VISIBLE_DEVICES=1 HF_HOME='/a b' NCCL_DEBUG=INFO TMPDIR=/srv \
    LD_LIBRARY_PATH=/srv/lib PYTHONPATH=/srv EMPTY= ODD="$(printf 'a\nb=\377')"; unset TERM"#;

/// What `env -0` wrote, without what differs between any two commands.
fn variables(bed: &TestBed, file: &str) -> BTreeSet<String> {
    let bytes = fs::read(bed.path(file)).unwrap();
    let entries =
        bytes.split(|&byte| byte == 0).map(|variable| variable.escape_ascii().to_string());
    let is_own = |variable: &String| {
        ["_=", "SHLVL=", "STORMLOG_MARKERS="].iter().any(|own| variable.starts_with(own))
    };
    entries.filter(|variable| !is_own(variable)).collect()
}

/// The same line, on a terminal.
fn on_terminal(line: &str) -> String {
    format!("script -qec '{}' /dev/null", line.replace('\'', r"'\''"))
}

#[test]
fn the_command_has_its_callers_environment_exactly() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    for (uid, start, has_terminal) in [
        (USER, "sudo", false),
        (USER, "sudo", true),
        (USER, "exec sudo", true),
        (USER, "sudo -E", false),
        (USER, "sudo nice", false),
        (0, "sudo", false),
        (0, "exec sudo", true),
    ] {
        let line = format!("{EXPORTS}; env -0 > plain; {start} {RUN} -- env -0 > observed");
        let line = if has_terminal { on_terminal(&line) } else { line };
        let output = RunOutput::of(&mut space.shell(uid, &line)).ok();
        assert_eq!(variables(&bed, "observed"), variables(&bed, "plain"), "{uid} {start}");
        assert!(!format!("{output:?}").contains("warning"), "{output:?}");
    }
}

#[test]
fn variables_that_are_given_to_sudo_or_set_after_it_win() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    let show = "printenv CUDA_VISIBLE_DEVICES HF_HOME HOME";
    for line in [
        format!("sudo CUDA_VISIBLE_DEVICES=3 {RUN} -- {show}"),
        format!("sudo env CUDA_VISIBLE_DEVICES=3 {RUN} -- {show}"),
        format!("sudo sh -c 'export CUDA_VISIBLE_DEVICES=3; \"$@\"; :' sh {RUN} -- {show}"),
    ] {
        let output = RunOutput::of(&mut space.shell(USER, &format!("{EXPORTS}; {line}"))).ok();
        assert_eq!(output.stdout, "3\n/a b\n/srv\n", "{line}");
    }
}

#[test]
fn a_program_of_the_active_environment_runs_on_the_callers_gpu_and_they_own_the_session() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[("sim", &sim(""))]);
    let line = r#"export PATH=/srv/sim/bin:$PATH LD_LIBRARY_PATH=/srv/sim/lib SIMGPU_DIR=/srv
        export CUDA_VISIBLE_DEVICES=1
        sudo "$(which stormlog-observe)" run -- script 'alloc a 3M' 'launch 5' tally"#;
    let output = RunOutput::of(&mut space.shell(USER, line)).ok();
    assert!(!output.stderr.contains("warning"), "{output:?}");
    assert_totals(&bed.payload(), &output.json());
    assert!(bed.records("process")[0].to_string().contains("CUDA_VISIBLE_DEVICES"));
    assert!(files_under(bed.out()).iter().all(|path| path.metadata().unwrap().uid() == USER));
}

#[test]
fn the_callers_environment_does_not_reach_root() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    RunOutput::of(&mut space.shell(0, "mkdir -m 700 closed && cp /bin/false closed/id")).ok();
    // The loader writes a file for each program that starts with this, as that program's user.
    let line = format!(
        "mkdir loaded; LD_DEBUG=libs LD_DEBUG_OUTPUT=/srv/loaded/by STORMLOG_LOG=trace \
         PATH=/srv/closed:$PATH sudo {RUN} --mark a=b -- id -u"
    );
    let output = RunOutput::of(&mut space.shell(USER, &line)).ok();
    assert_eq!(output.stdout, format!("{USER}\n"));
    assert!(output.stderr.starts_with("observing"), "{output:?}");
    let owners =
        files_under(bed.path("loaded")).into_iter().map(|path| path.metadata().unwrap().uid());
    assert_eq!(BTreeSet::from_iter(owners), [USER].into());

    // Under a second sudo the command is root's, so it must have none of the user's variables.
    let line = format!("{EXPORTS}; sudo sudo {RUN} -- sh -c 'id -u; echo $PYTHONPATH'");
    assert_eq!(RunOutput::of(&mut space.shell(USER, &line)).ok().stdout, "0\n\n");
    // Nor does the user's command get root's.
    let line = format!("SECRET=1 sudo SUDO_UID={USER} {RUN} -- sh -c 'id -u; echo $SECRET'");
    assert_eq!(RunOutput::of(&mut space.shell(0, &line)).ok().stdout, format!("{USER}\n\n"));
}

#[test]
fn the_umask_and_the_stack_limit_are_the_callers() {
    let bed = TestBed::new();
    let line = format!("umask 002; ulimit -Ss 16000; sudo {RUN} -- sh -c 'umask; ulimit -s'; :");
    let output = RunOutput::of(&mut Namespace::with_sudo(&bed, &[]).shell(USER, &line)).ok();
    assert_eq!(output.stdout, "0002\n16000\n");
}

#[test]
fn a_sudo_that_leaves_no_process_behind_gets_a_warning() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    let settings = "echo 'Defaults !pam_session, !pam_setcred, !use_pty' >> /etc/sudoers";
    RunOutput::of(&mut space.shell(0, settings)).ok();
    let output =
        RunOutput::of(&mut space.shell(USER, &format!("sudo {RUN} -- printenv HOME"))).ok();
    assert!(output.stdout == "/srv\n" && output.stderr.contains("pam_session"), "{output:?}");
}

#[test]
fn compare_and_serve_start_their_commands_in_the_callers_environment() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    let line = r#"printf '#!/bin/sh\necho $(id -u) $HF_HOME >> seen\n' > bin/job; chmod +x bin/job
        export HF_HOME=/hub; observer=$(which stormlog-observe)
        sudo $observer compare --no-ebpf --runs 2 --wait-quiet off --noise 99% --a job --b 'job; :'
        wc -l < seen > compared; sudo $observer serve --no-ebpf -- job"#;
    let output = RunOutput::of(&mut space.shell(USER, line));
    let seen = fs::read_to_string(bed.path("seen")).unwrap_or_else(|_| panic!("{output:?}"));
    let compared: usize = fs::read_to_string(bed.path("compared")).unwrap().trim().parse().unwrap();
    assert!(compared >= 4 && seen == format!("{USER} /hub\n").repeat(compared + 1), "{seen}");
}

#[test]
fn a_signal_to_sudo_or_to_its_group_arrives_once() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    RunOutput::of(bed.command(&["cc", "-o", "counter"]).arg(source(COUNTER))).ok();
    let line = format!("exec setsid sudo {RUN} -- ./counter");
    for (sender, group) in [(0, "-"), (USER, "-"), (USER, "")] {
        let job = Running::until("ready", &mut space.shell(USER, &line));
        if !group.is_empty() {
            job.stop();
        }
        RunOutput::of(&mut space.shell(sender, &format!("kill -TERM {group}{}", job.pid()))).ok();
        assert_eq!(counted(job), [libc::SIGTERM], "{sender} {group}");
    }
}

#[test]
fn ctrl_c_on_sudos_terminal_arrives_once() {
    let bed = TestBed::new();
    let space = Namespace::with_sudo(&bed, &[]);
    RunOutput::of(bed.command(&["cc", "-o", "counter"]).arg(source(COUNTER))).ok();
    let keys = r"until grep -qs ready screen; do sleep 0.05; done; printf '\003'
        until grep -q 'signal 2' screen; do sleep 0.05; done; sleep 0.5; echo; sleep 0.5";
    let line = on_terminal(&format!("exec sudo {RUN} -- ./counter"));
    RunOutput::of(&mut space.shell(USER, &format!("({keys}) | {line} > screen"))).ok();
    let screen = fs::read_to_string(bed.path("screen")).unwrap();
    assert_eq!(screen.matches("signal 2").count(), 1, "{screen}");
}
