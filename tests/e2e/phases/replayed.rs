//! Inferred phases, and the phases of several ranks, from recordings.

use super::*;

#[test]
fn without_markers_a_whole_life_is_inferred() {
    let load = ["repeat 30", "alloc weights 128M", "sleep 100", "end"];
    let steady = ["kernel-time 10", "for 5000", "launch 10", "sync", "end"];
    let payload = |name, options| {
        let bed = TestBed::replay(&format!("phases/{name}"), || {
            let bed = TestBed::new();
            bed.run(options, &script(&[&load[..], &steady, &["sleep 3000"]].concat())).ok();
            bed
        });
        bed.payload()
    };
    // Without probes there is no evidence.
    assert_eq!(names(&payload("whole-life-polled", "--no-ebpf")), ["steady"]);

    let payload = payload("whole-life", "");
    assert_eq!(names(&payload), ["start-up", "steady", "shutdown"]);
    let [_, steady, shutdown] = list(&payload["phases"]) else { unreachable!() };
    assert!(steady["limit"].as_str().unwrap().starts_with("gpu"), "{steady:#}");
    assert_eq!(shutdown["memory"]["driver"]["peak_bytes"], 30 * GIB / 8);
    assert_eq!([&shutdown["limit"], &shutdown["inferred"]], [&Value::from("idle"), &true.into()]);
    assert_eq!(payload["steps"]["source"], "syncs");
    assert_near(number(&payload["steps"]["count"]), 50, 0.1);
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
