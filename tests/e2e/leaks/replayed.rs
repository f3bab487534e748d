//! Variants of the leak rule, from recordings. They hold line numbers of `tensors.py`.

use super::*;

#[test]
fn the_same_loop_without_its_leak_gets_no_finding() {
    let bed = TestBed::replay("leaks/hot-loop-without-leak", || {
        let bed = big_gpu();
        bed.run("", &tensors("python3", HOT)).ok();
        bed
    });
    assert!(is_sampled(&bed, "tensors"));
    assert_no_warning(&bed.report());
}

#[test]
fn a_python_leak_ends_in_one_oom_at_its_line() {
    let bed = TestBed::replay("leaks/python-until-oom", || {
        let bed = TestBed::new().with("SIMGPU_MEMORY", &(4u64 << 30).to_string());
        bed.run("", &tensors("python3", "--leak 8388608 --seconds 100"));
        bed
    });
    let report = bed.report();
    assert_eq!(report["payload"]["processes"][0]["exit"]["code"], 1);
    assert_blames_leak(&report, JOB);
    let [oom] = findings(&report, "oom")[..] else { panic!("{:#}", report["findings"]) };
    assert_eq!(oom["metrics"]["requested_bytes"], 8 << 20);
    let place = format!("tensors.py:{}", marked_line(JOB, "LEAK"));
    assert!(oom["message"].as_str().unwrap().contains(&place), "{oom}");
    assert_eq!(RunOutput::of(&mut bed.observer("analyze")).code, Some(3));
}
