//! Stormlog itself resolves the phases that a job marked.

use serde_json::{Value, json};

use crate::asset;
use crate::harness::*;
use crate::stormlog::load_and_query;

/// Stormlog's spans and samples, once its strict loader has taken the directory.
fn replay(bed: &TestBed) -> Value {
    load_and_query(bed);
    let words = [asset("stormlog/bin/python"), source("real/read_phases.py"), bed.out()];
    RunOutput::of(&mut bed.command(&words)).ok().json()
}

/// The journal's phase of this name and rank, as the span that Stormlog should have for `of_rank`.
fn span(bed: &TestBed, path: &[&str], rank: Option<u32>, of_rank: u32) -> Value {
    let is_it =
        |phase: &Value| phase["name"] == path[path.len() - 1] && phase["rank"] == json!(rank);
    let phase = bed.records("phase").into_iter().rfind(is_it).unwrap();
    json!([of_rank, path, phase["start_ns"], phase["end_ns"], false])
}

#[test]
fn nested_phases_have_the_journals_times_and_hold_their_samples() {
    let bed = TestBed::new();
    let (begin, end) = (r#"mark {"begin":"évaluation"}"#, r#"mark {"end":"évaluation"}"#);
    let job =
        ["mark load", "alloc a 1G", "mark train", "sleep 20", begin, "sleep 3000", end, "sleep 20"];
    bed.run("", &script(&job)).ok();
    let replay = replay(&bed);
    let spans =
        [&["load"][..], &["train"], &["train", "évaluation"]].map(|path| span(&bed, path, None, 0));
    assert_eq!(list(&replay["spans"]).len(), 3);
    assert!(spans.iter().all(|span| list(&replay["spans"]).contains(span)), "{replay}");
    let is_inside = |sample: &Value| sample[2] == json!(["train / évaluation"]);
    assert!(list(&replay["samples"]).iter().any(is_inside), "{replay}");
}

#[test]
fn a_ranks_phase_is_its_own_and_the_jobs_is_every_ranks() {
    let bed = TestBed::new();
    let line = r#"echo job >> "$STORMLOG_MARKERS"
        for rank in 0 1; do
            RANK=$rank WORLD_SIZE=2 "$0" "device $rank" 'alloc a 1G' \
                "mark {\"phase\":\"part $rank\",\"rank\":$rank}" 'sleep 2500' &
        done; wait
        echo '{"phase":"unlaunched","rank":5}' >> "$STORMLOG_MARKERS""#;
    bed.run("", &["sh", "-c", line, &sim("bin/script")]).ok();
    let spans = [
        span(&bed, &["job"], None, 0),
        span(&bed, &["part 0"], Some(0), 0),
        span(&bed, &["job"], None, 1),
        span(&bed, &["part 1"], Some(1), 1),
        span(&bed, &["unlaunched"], Some(5), 5),
    ];
    assert_eq!(replay(&bed)["spans"], json!(spans));
}
