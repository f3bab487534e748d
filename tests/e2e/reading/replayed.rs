//! Queries whose answers depend on when things happened, from a recording.

use super::*;

#[test]
fn queries_group_and_filter() {
    let bed = TestBed::replay("reading/two-ranks", || two_ranks(""));
    let query = |what, key| query(&bed, what, key);
    assert_eq!(query("sessions", "ranks"), json!([2]));
    assert_eq!(query("sessions --rank 5", "ranks"), json!([]));
    assert_eq!(query("summary", "launches"), json!([600]));
    assert_eq!(query("summary --group-by rank", "peak_gpu_bytes"), json!([GIB, 2 * GIB]));
    assert_eq!(query("summary --group-by rank --rank 1 --since 3.5s", "launches"), json!([200]));
    assert!(list(&query("summary --group-by phase", "phase")).contains(&json!("late")));
    assert_eq!(query("kernels", "launches"), json!([400, 200]));
    assert_eq!(query("kernels --rank 0 --until 3.5s", "name"), json!(["first"]));
    assert_eq!(query("ooms", "requested_bytes"), json!([64 * GIB]));
    assert_eq!(
        [query("ooms --rank 0", "pid"), query("ooms --until 3s", "pid")],
        [json!([]), json!([])]
    );
    assert_eq!(query("events --kind allocation --rank 1", "data")[0]["bytes"], 2 * GIB);
    assert_eq!(query("events --limit 1", "kind"), json!(["session_start"]));

    let text = |what: &str| RunOutput::of(&mut bed.observer(&format!("query {what}"))).ok().stdout;
    assert!(
        text("summary --group-by rank").contains("2.0 GiB") && text("events").contains("64.0 GiB")
    );
    assert!(text("kernels --csv").starts_with("session_id,launches,"));
    let cut_short = format!("set -o pipefail; {} query events | head -1", OBSERVER.display());
    assert_eq!(RunOutput::of(&mut bed.command(&["bash", "-c", &cut_short])).ok().stderr, "");
}
