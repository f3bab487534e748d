//! The marker file of a process that was already running.

use std::os::unix::fs::{PermissionsExt, chown, symlink};

use super::*;

fn with_file(name: &str) -> TestBed {
    TestBed::new().with("STORMLOG_MARKERS", name)
}

#[test]
fn a_running_jobs_file_is_read_from_its_end_and_left_as_it_is() {
    let bed = with_file("marks");
    let line = r#"mark before; printf half >> marks; ready; mark line; mark after
                  yes "$(printf %999s)" | head -c 3000000 >> marks; mark last"#;
    bed.run_attached("", &shell(line)).ok();
    assert_eq!(names(&bed), ["after", "last"]);
    let text = fs::read_to_string(bed.path("marks")).unwrap();
    assert!(text.starts_with("before\nhalfline\nafter\n") && !text.contains('\0'));
}

#[test]
fn a_file_that_comes_later_is_written_anew_or_is_replaced_is_followed() {
    let bed = with_file("marks");
    let line = "ready; mark one; ready; echo two > marks; ready; rm marks; mark three; ready
                echo four > new; mv new marks; ready";
    let mut target = bed.start(&shell(line));
    let observer = bed.attach(&target, "");
    let expected = ["one", "two", "three", "four"];
    for name in expected {
        target.step();
        wait_for_phase(&bed, name);
    }
    target.finish().ok();
    observer.finish().ok();
    assert_eq!((names(&bed), problem(&bed)), (expected.map(String::from).into(), String::new()));
}

#[test]
fn a_job_that_an_observed_shell_starts_later_names_its_own_file() {
    let bed = TestBed::new();
    let job = "until [ -e go ]; do echo late >> marks || exit; sleep 0.05; done";
    let mut target = bed.start(&shell(&format!("ready; STORMLOG_MARKERS=marks sh -c '{job}'")));
    let observer = bed.attach(&target, "");
    target.go_on();
    wait_for_phase(&bed, "late");
    fs::write(bed.path("go"), "").unwrap();
    target.finish().ok();
    observer.finish().ok();
    assert_eq!(problem(&bed), "");
}

#[test]
fn a_program_with_more_rights_than_its_caller_names_no_file() {
    let bed = with_file("marks");
    // As a set-user-ID program starts: its real user is not its effective one.
    let line = format!("setpriv --ruid={NOBODY} bash -pc");
    let words = behind(&line, vec![shell("ready; mark secret")[2].clone()]);
    bed.run_attached("--no-ebpf", &words).ok();
    assert_eq!(fs::read_to_string(bed.path("marks")).unwrap(), "secret\n");
    assert!(names(&bed).is_empty());
}

#[test]
fn the_path_is_the_one_that_the_job_sees() {
    let bed = TestBed::new();
    fs::create_dir(bed.path("private")).unwrap();
    let bed = {
        let path = bed.path("private/marks");
        bed.with("STORMLOG_MARKERS", &path)
    };
    let words = shell("mount -t tmpfs none private; mark before; ready; mark inside");
    bed.run_attached("", &behind("unshare --mount", words.into())).ok();
    assert_eq!(names(&bed), ["inside"]);
    assert!(!Path::new(&bed.path("private/marks")).exists());
}

#[test]
fn only_a_regular_file_that_the_jobs_user_can_read_is_read() {
    let folder = public_folder();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("closed")).unwrap();
    let files = ["own", "roots", "closed/open"];
    for name in files {
        fs::write(path(name), "").unwrap();
    }
    for (name, mode) in
        [("own", 0o600), ("roots", 0o640), ("closed", 0o700), ("closed/open", 0o666)]
    {
        fs::set_permissions(path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    chown(path("own"), Some(NOBODY), None).unwrap();
    symlink(path("roots"), path("link")).unwrap();
    RunOutput::of(TestBed::new().command(&["mkfifo", "--mode=666"]).arg(path("pipe"))).ok();

    let denied = "Permission denied";
    for (name, words) in
        [("own", ""), ("link", denied), ("closed/open", denied), ("pipe", "not a regular file")]
    {
        let bed = with_file(path(name).to_str().unwrap());
        let as_nobody = format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups");
        let target = bed.start(&behind(&as_nobody, shell("ready").into()));
        let observer = bed.attach(&target, "--no-ebpf");
        for file in files {
            let line = format!("echo {file} >> {}", path(file).display());
            RunOutput::of(&mut bed.command(&shell(&line))).ok();
        }
        target.finish().ok();
        observer.finish().ok();
        assert_eq!(names(&bed), if name == "own" { vec!["own"] } else { vec![] });
        let problem = problem(&bed);
        assert!(problem.contains(words), "{name}: {problem}");
        assert_eq!(problem.is_empty(), words.is_empty(), "{name}: {problem}");
    }
}
