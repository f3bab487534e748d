//! `--mark`, and the relay that carries the command's output.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rustix::process::{Pid, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::*;

/// Their folders in `/proc`.
fn relays(observer: u32) -> Vec<String> {
    let children =
        fs::read_to_string(format!("/proc/{observer}/task/{observer}/children")).unwrap();
    let folders = children.split_whitespace().map(|pid| format!("/proc/{pid}"));
    folders
        .filter(|folder| fs::read_to_string(format!("{folder}/comm")).unwrap() == "mark-relay\n")
        .collect()
}

#[test]
fn either_stream_marks_phases_and_passes_through_unchanged() {
    let bed = TestBed::new();
    let mut random = fastrand::Rng::with_seed(5);
    let mut bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(1 << 20).collect();
    bytes.extend([b'x'; 3 << 20].iter().chain(b"\nlr=1 at 10%\rlr=1 at 90%\r\nno line end"));
    fs::write(bed.path("bytes"), &bytes).unwrap();
    let line =
        "echo loading >&2; until [ -e go -o ! -e bytes ]; do sleep 0.05; done; cat bytes; exit 9";
    let mut command = bed.runner(
        r"--mark ^loading$=load --mark ^lr=1\sat=train --mark line\send$=last",
        &shell(line),
    );
    let job = Running::until("loading", &mut behind_file(&bed, &mut command));
    wait_for_phase(&bed, "load");
    fs::write(bed.path("go"), "").unwrap();
    assert_eq!(job.finish().code, Some(9));
    assert!(fs::read(bed.path("output")).unwrap() == bytes);
    assert_eq!(names(&bed), ["load", "train", "last"]);
    assert!(phases(&bed).iter().all(|phase| phase["source"] == "output"));
}

/// The same command, with its standard output in the file `output`.
fn behind_file(bed: &TestBed, command: &mut std::process::Command) -> std::process::Command {
    let mut shell = bed.command(&["sh", "-c", r#"exec "$@" > output"#, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

#[test]
fn a_prompt_is_shown_and_matched_before_its_line_ends() {
    let bed = TestBed::new();
    let mut command = bed.runner("--mark Name:=ask", &shell("printf 'Name: '; ready; echo"));
    let job = Running::until("ready", &mut behind_file(&bed, &mut command));
    wait_for_phase(&bed, "ask");
    eventually("it is shown", || fs::read(bed.path("output")).unwrap() == b"Name: ");
    job.finish().ok();
    assert_eq!(names(&bed), ["ask"]);
}

#[test]
fn both_streams_in_one_place_keep_their_order_and_come_before_the_summary() {
    let bed = TestBed::new();
    // The descendant keeps the streams open until the test ends.
    let line = "for n in $(seq 9000); do echo out $n; echo err $n >&2; done
                (while [ -e output ]; do sleep 0.1; done) &";
    let output = File::create(bed.path("output")).unwrap();
    let mut command = bed.runner("--mark 9000=last", &shell(line));
    assert!(command.stdout(output.try_clone().unwrap()).stderr(output).status().unwrap().success());
    let lines: String = (1..=9000).map(|n| format!("out {n}\nerr {n}\n")).collect();
    assert!(fs::read_to_string(bed.path("output")).unwrap().contains(&(lines + "\nSession ")));
    assert_eq!(names(&bed), ["last"]);
}

#[test]
fn a_stalled_or_killed_observer_costs_the_job_no_output() {
    let bed = TestBed::new();
    let line = r#"ready; seq 100000 >&2; ready; seq 100000"#;
    let mut observer =
        Running::until("ready", &mut bed.runner("--mark 1$=a --mark 2$=b", &shell(line)));
    let relays = relays(observer.pid());
    assert_eq!(relays.len(), 2);
    for relay in &relays {
        let status = fs::read_to_string(format!("{relay}/status")).unwrap();
        assert!(status.contains(&format!("CapPrm:\t{:016}", 0)), "{status}");
        let links = files_under(format!("{relay}/fd")).into_iter().flat_map(fs::read_link);
        let links = format!("{:?}", Vec::from_iter(links));
        assert!(links.contains("pipe:") && !links.contains("anon_inode"), "{links}");
    }
    observer.stop();
    observer.step();
    observer.signal(Signal::KILL);
    observer.wait_for_state('Z');
    // This returns only once the relays have ended.
    let output = observer.finish();
    let numbers: String = (1..=100_000).map(|n| format!("{n}\n")).collect();
    assert!(output.stdout == numbers && output.stderr.contains(&numbers));
}

#[test]
fn matches_that_a_stalled_observer_missed_are_counted_and_the_last_is_kept() {
    let bed = TestBed::new();
    let line = r#"ready; printf 'a\nb\n%.0s' $(seq 20000) >&2; echo done >&2; ready"#;
    let mut command = bed.runner("--mark ^a=a --mark ^b=b --mark ^done=last", &shell(line));
    let mut observer = Running::until("ready", &mut command);
    observer.stop();
    observer.step();
    observer.signal(Signal::CONT);
    wait_for_phase(&bed, "last");
    observer.finish().ok();
    let causes = bed.payload()["coverage"]["loss_causes"].take();
    let (lost, dropped) =
        (number(&causes["output_matches_lost"]), causes["phases_dropped"].as_u64());
    assert_eq!(lost + dropped.unwrap_or(0) + names(&bed).len() as u64, 40_001);
}

#[test]
fn what_the_job_says_after_an_interrupt_arrives() {
    let bed = TestBed::new();
    let line = "trap 'echo saving; exit 3' INT; echo ready >&2; while :; do sleep 0.05; done";
    let mut command = behind("env --default-signal=INT", shell(line).into());
    command = behind(&format!("{} run --mark saving=save --", OBSERVER.display()), command);
    let job = Running::until("ready", bed.command(&command).process_group(0));
    kill_process_group(Pid::from_raw(job.pid() as i32).unwrap(), Signal::INT).unwrap();
    let output = job.finish();
    assert!(output.code == Some(3) && output.stdout.starts_with("saving\n"), "{output:?}");
    assert_eq!(names(&bed), ["save"]);
}

#[test]
fn a_reader_that_stops_early_ends_the_job_as_it_would_without_a_relay() {
    let bed = TestBed::new();
    let mut command = bed.runner("--mark y=yes", &["yes"]);
    let mut job = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    job.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(shell_code(job.wait().unwrap()), Some(128 + libc::SIGPIPE));
}

#[test]
fn on_a_terminal_the_job_sees_a_terminal_of_the_same_size() {
    let bed = TestBed::new();
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut screen = File::from(openpt(flags).unwrap());
    unlockpt(&screen).unwrap();
    let resize = |ws_col| Winsize { ws_row: 30, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
    tcsetwinsize(&screen, resize(100)).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    // Python would hold these lines back from a pipe.
    let program = "import os, time\nprint('wide', *os.get_terminal_size())\n\
                   while os.get_terminal_size().columns == 100: time.sleep(0.02)\n\
                   print('wide', *os.get_terminal_size())";
    let mut command = bed.runner("--mark 100=first --mark 120=second", &["python3", "-c", program]);
    command.env_remove("PYTHONUNBUFFERED").process_group(0).stdout(terminal).stderr(Stdio::null());
    let mut job = command.spawn().unwrap();
    drop(command);
    let mut shown = vec![0; "wide 100 30\r\n".len()];
    screen.read_exact(&mut shown).unwrap();
    tcsetwinsize(&screen, resize(120)).unwrap();
    kill_process_group(Pid::from_child(&job), Signal::WINCH).unwrap();
    assert!(job.wait().unwrap().success());
    // A terminal's end is an error.
    screen.read_to_end(&mut shown).unwrap_err();
    assert_eq!(String::from_utf8_lossy(&shown), "wide 100 30\r\nwide 120 30\r\n");
    assert_eq!(names(&bed), ["first", "second"]);
}

#[test]
fn without_a_rule_the_job_has_the_observers_own_streams() {
    let line = "for n in 1 2; do [ /proc/$$/fd/$n -ef /proc/$PPID/fd/$n ] || exit 1; done";
    let codes = ["--no-ebpf", "--no-ebpf --mark a=b"]
        .map(|options| TestBed::new().run(options, &shell(line)).code);
    assert_eq!(codes, [Some(0), Some(1)]);
}

#[test]
fn a_rule_that_cannot_work_is_a_usage_error_that_says_why() {
    for (arguments, words) in [
        ("run --mark train -- true", "expected REGEX=PHASE"),
        ("run --mark epoch= -- true", "blank name"),
        ("run --mark (epoch=train -- true", "unclosed group"),
        ("run --mark (a{999}){999}=train -- true", "size limit"),
        ("--pid 4194305 --mark epoch=train", "only `run` can read a job's output"),
    ] {
        let output = RunOutput::of(&mut TestBed::new().observer(arguments));
        assert!(output.code == Some(2) && output.stderr.contains(words), "{output:?}");
    }
}

#[test]
fn output_that_a_full_disk_refuses_is_counted() {
    let bed = TestBed::new();
    let full = File::options().write(true).open("/dev/full").unwrap();
    RunOutput::of(bed.runner("--mark loading=load", &shell("echo loading")).stdout(full)).ok();
    assert_eq!(bed.payload()["coverage"]["loss_causes"]["output_bytes_lost"], 8);
}
