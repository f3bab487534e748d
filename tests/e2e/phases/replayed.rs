//! Inferred phases, and the phases of several ranks, from recordings.

use super::*;

#[test]
fn without_markers_a_whole_life_is_inferred() {
    let load = ["repeat 30", "alloc weights 128M", "sleep 100", "end"];
    let steady = ["kernel-time 10", "for 5000", "launch 10", "sync", "end"];
    for (name, options) in [("whole-life", ""), ("whole-life-polled", "--no-ebpf")] {
        let bed = TestBed::replay(&format!("phases/{name}"), || {
            let bed = TestBed::new();
            bed.run(options, &script(&[&load[..], &steady, &["sleep 3000"]].concat())).ok();
            bed
        });
        let payload = bed.payload();
        // Counters that come once a second can make the start of the work look like a warm-up.
        let phases = list(&payload["phases"]).iter().filter(|phase| phase["name"] != "warm-up");
        let [load, steady, shutdown] = phases.collect::<Vec<_>>()[..] else {
            panic!("{:#}", payload["phases"])
        };
        let names = [load, steady, shutdown].map(|phase| &phase["name"]);
        assert_eq!(names, ["load", "steady", "shutdown"]);
        assert!(steady["limit"].as_str().unwrap().starts_with("gpu"), "{steady:#}");
        assert_eq!(shutdown["memory"]["driver"]["peak_bytes"], 30 * GIB / 8);
        assert_eq!(
            [&shutdown["limit"], &shutdown["inferred"]],
            [&Value::from("idle"), &true.into()]
        );
    }
}

#[test]
fn one_ranks_waiting_is_not_anothers() {
    let bed = TestBed::replay("phases/busy-and-idle-rank", || {
        let bed = TestBed::new();
        let rank = |rank: u32, round: &str| {
            let mark = format!(r#"'mark {{"phase":"train","rank":{rank}}}'"#);
            let setup =
                format!("'device {rank}' 'alloc weights 1G' 'kernel-time 10' 'sync-mode block'");
            let variables = format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2");
            format!("{variables} {} {setup} {mark} 'for 3000' {round} end &", sim("bin/script"))
        };
        let ranks = format!("{} {} wait", rank(0, "'launch 20' sync"), rank(1, "'sleep 200'"));
        bed.run("", &["sh", "-c", &ranks]).ok();
        bed
    });
    let payload = bed.payload();
    let phases = list(&payload["phases"]);
    let [busy, idle] =
        [0, 1].map(|rank| phases.iter().find(|phase| phase["rank"] == rank).unwrap());
    assert_eq!([&busy["limit"], &idle["limit"]], ["gpu", "idle"], "{phases:#?}");
    assert_eq!(idle["calls"]["stream_sync_ns"], 0);
    assert_eq!([&busy["gpus"][0]["index"], &idle["gpus"][0]["index"]], [0, 1]);
}
