use observer_analysis::Analysis;
use observer_analysis::fixture::{Stream, training_job};
use observer_model::{Body, FileFaults, Health, HealthState, Pid};

use super::*;

#[test]
fn the_example_in_the_reference_is_what_a_training_job_prints() {
    let text = summary(&training_job().summary());
    assert!(include_str!("../../../../../docs/reference/summary.md").contains(&text), "{text}");
}

#[test]
fn names_from_the_target_neither_steer_the_terminal_nor_overflow_it() {
    let name = "a\u{1b}[2J\r\n\u{9b}\u{202e}\u{2066}é".repeat(40);
    let detail = Some(name.clone());
    let text = summary(
        &Stream::new(true)
            .process(1, &name)
            .launches(1, 5)
            .kernel(1, 0, &name, 5)
            .failure(1, &name, 2)
            .add(Body::FileFaults(FileFaults { pid: Pid(1), path: name.clone(), major_faults: 1 }))
            .add(Body::Health(Health { source: name.clone(), state: HealthState::Failed, detail }))
            .summary(),
    );
    assert!(text.contains(r"a\u{1b}[2J\r\n\u{9b}\u{202e}\u{2066}é"), "{text}");
    assert!(text.chars().all(|c| matches!(c, '\n' | ' '..='~' | 'é')), "{text}");
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
}

#[test]
fn a_script_with_500_children_takes_a_few_lines() {
    let mut stream = Stream::new(true);
    stream.process(1, "sh build.sh");
    for pid in 2..502 {
        stream.process(pid, "grep").faults(pid, 100).exit(pid, (pid % 2) as i32);
    }
    let text = summary(&stream.exit(1, 0).summary());
    assert!(text.contains("500 other processes\n  Together       50,000 minor faults"), "{text}");
    assert!(text.contains("250 of those with an error"), "{text}");
    assert!(text.lines().count() < 15 && !text.contains("What went wrong"), "{text}");
}

#[test]
fn a_session_without_ebpf_says_what_it_lacks_and_shows_no_zeros() {
    let text = summary(&Stream::new(false).process(1, "job").summary());
    assert!(text.contains("Without eBPF   GPU allocations"), "{text}");
    assert!(!text.contains("0 B") && !text.contains("Launches"), "{text}");
}

#[test]
fn a_session_with_no_records_still_has_a_summary() {
    let text = summary(&Analysis::default().summary("interrupted"));
    assert!(text.contains("the observer stopped before"), "{text}");
}
