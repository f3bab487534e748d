//! What each dashboard must show of the jobs in `fleet.rs`.

use super::dashboard::QueryRange;
use super::fleet::{GroundTruth, RELEASES};

const GIB: f64 = (1u64 << 30) as f64;

/// Once each of these has an answer, all that is slow to be found has been.
pub const SETTLED: [&str; 7] = [
    r#"ALERTS{alertname="StormlogMemoryWillRunOut"}"#,
    r#"ALERTS{alertname="StormlogSlowRank", rank="2"}"#,
    r#"ALERTS{alertname="StormlogJobHung"}"#,
    r#"ALERTS{alertname="StormlogGpuHeldIdle"}"#,
    r#"stormlog_job_findings{kind="straggler"}"#,
    r#"stormlog_job_leak_bytes_per_second"#,
    r#"absent(stormlog_job_info{job_id=~"search-.*"})"#,
];

/// Prometheus extrapolates by up to a scrape at each end of a series, and the machine may be busy.
#[track_caller]
fn assert_about(seen: f64, truth: f64) {
    assert!((seen - truth).abs() <= 0.25 * truth.abs(), "{seen} is not about {truth}");
}

pub fn check(range: QueryRange, truth: &GroundTruth) {
    // On threads, so that one run shows what is wrong with each dashboard.
    std::thread::scope(|scope| {
        scope.spawn(|| fleet_and_node(range));
        scope.spawn(|| job(range, truth));
        scope.spawn(|| tenants(range, truth));
        scope.spawn(|| releases(range, truth));
        scope.spawn(|| agents(range));
        scope.spawn(|| alerts(range));
    });
}

fn fleet_and_node(range: QueryRange) {
    let fleet = range.open("fleet", &[]);
    let counts = ["Nodes", "GPUs", "GPUs held", "Jobs running", "OOMs", "Xids"];
    assert_eq!(counts.map(|panel| fleet.value(panel, "")), [2.0, 6.0, 5.0, 5.0, 1.0, 1.0]);
    assert_eq!(fleet.value("Nodes/GPU memory", "instance=a"), 10.5 * GIB);
    assert_eq!(
        fleet.cells("Jobs", "instance team"),
        ["a", "a search", "a speech", "a vision", "b search", "b search"]
    );
    let findings = fleet.cells("Findings", "key kind rank");
    for finding in ["greedy oom", "leaky leak", "stuck hang 1", "train straggler 2"] {
        assert!(findings.iter().any(|row| row == finding), "no {finding} in {findings:?}");
    }
    assert_eq!(range.open("fleet", &[("node", "b")]).value("GPUs", ""), 2.0);

    let node = range.open("node", &[("node", "a")]);
    assert_eq!(node.value("GPUs/Last Xid", "gpu=1"), 79.0);
    assert_eq!(node.value("Uncorrected ECC errors", ""), 1.0);
    assert_eq!(node.value("OOMs", ""), 0.0);
    assert_eq!(node.value("Memory used", "gpu=3"), 4.5 * GIB);
    assert_eq!(node.value("Jobs/GPU memory", &session(range, "train")), 6.0 * GIB);
    assert_eq!(node.cells("Throttling", "gpu reason"), ["2 hardware_thermal"]);
}

/// As "session=ID", of a job that has one.
fn session(range: QueryRange, job: &str) -> String {
    format!("session={}", range.open("job", &[("job", job)]).choices["session"].concat())
}

fn job(range: QueryRange, truth: &GroundTruth) {
    let job = range.open("job", &[("job", "train")]);
    let [session] = &job.choices["session"][..] else { panic!("{:?}", job.choices) };
    assert!(truth.sessions.contains(session));
    assert_eq!(
        job.cells("Sessions", "instance job_id run_id folder"),
        [format!("a train run-7 /var/lib/stormlog-observe/observe/{session}")]
    );
    assert_eq!(job.value("GPU memory held", ""), 6.0 * GIB);
    assert_eq!(job.value("Figures", "name=loss"), 0.5);
    let [first, second, slow] =
        [0, 1, 2].map(|rank| job.value("Ranks/Share of work", &format!("rank={rank}")));
    assert!(slow > 1.5 * first.max(second), "{first} {second} {slow}");
    // Each of the three ranks gives 100 tokens, and makes 5 launches, in a step of over 200 ms.
    let (step, tokens) = (job.value("Step time", ""), job.value("Tokens a second", ""));
    assert!(step >= 0.2, "{step}");
    assert_about(tokens, 300.0 / step);
    assert_about(job.value("Launches by rank", "rank=0"), 5.0 / step);

    // One session on node a, and on b one from each life of its agent.
    let leaky = range.open("job", &[("job", "leaky")]);
    assert_eq!(leaky.cells("Sessions", "instance"), ["a", "b", "b"]);
    let rate = leaky.value("Leaks/Rate", "gpu=1") / (20 << 20) as f64;
    assert!((0.5..1.25).contains(&rate), "{rate} of the leak's greatest rate");

    // The fleet's link for a job that has no id opens it.
    let rows = range.open("fleet", &[]).rows("Jobs");
    let key = rows.iter().find(|row| row.label("team").is_empty()).unwrap().label("key");
    assert_eq!(range.open("job", &[("job", key)]).value("GPU memory held", ""), 0.5 * GIB);
}

fn tenants(range: QueryRange, truth: &GroundTruth) {
    let tenants = range.open("tenants", &[]);
    let hours = truth.held_seconds / 3600.0;
    // The last two share one GPU.
    for (team, gpus) in [("team=vision", 3.0), ("team=speech", 0.5), ("team=(none)", 0.5)] {
        assert_about(tenants.value("Tenants/GPU-hours", team), gpus * hours);
    }
    assert_about(tenants.value("GPU-hours", ""), tenants.value("GPU-hours of everybody", ""));
    assert_about(tenants.value("Tenants/Idle GPU-hours", "team=speech"), 0.5 * hours);
    assert_eq!(tenants.cells("Tenants/With an OOM", "team"), ["search"]);
    assert_eq!(tenants.cells("Idle holdings", "instance gpu team"), ["a 3", "a 3 speech"]);
    assert_eq!(tenants.value("Idle holdings", "key=notebook"), 4.0 * GIB);
    assert_about(range.open("tenants", &[("team", "vision")]).value("GPU-hours", ""), 3.0 * hours);
    for by in &tenants.choices["by"] {
        let rows = range.open("tenants", &[("by", by)]).rows("Tenants");
        let sum: f64 = rows.iter().map(|row| row.value).sum();
        assert!((sum - tenants.value("GPU-hours", "")).abs() < 1e-9, "{rows:#?}");
    }
}

fn releases(range: QueryRange, truth: &GroundTruth) {
    let releases = range.open("releases", &[("workload", "search")]);
    for ((name, _, launches), step) in RELEASES.into_iter().zip(truth.step_seconds) {
        let value =
            |column| releases.value(&format!("Releases/{column}"), &format!("release={name}"));
        assert_about(value("Step time"), step);
        assert_about(value("Launches a step"), launches.into());
        assert_about(value("Copied a step"), (1 << 20).into());
    }
    let [before, after] = truth.step_seconds;
    assert_about(1.0 + releases.value("Step time", ""), after / before);
    assert_about(releases.value("Launches a step", ""), -0.6);
    assert_eq!(releases.value("Peak on a GPU", ""), 0.5);
    assert_eq!(releases.cells("Jobs compared", "release key"), ["v1 search-v1", "v2 search-v2"]);
}

fn agents(range: QueryRange) {
    let agents = range.open("agents", &[]);
    let counts = ["Healthy", "Not answering", "Without eBPF", "Failed sessions", "Failed reloads"];
    assert_eq!(counts.map(|panel| agents.value(panel, "")), [2.0, 0.0, 0.0, 0.0, 0.0]);
    let restarts =
        ["instance=a", "instance=b"].map(|label| agents.value("Agents/Restarts in range", label));
    assert_eq!(restarts, [0.0, 1.0]);
    assert_eq!(agents.value("Agents/Processes", "instance=a"), 6.0);
}

/// The rules, on real series. Those with a `for` are only pending after so short a time.
fn alerts(range: QueryRange) {
    let rows =
        range.prometheus.rows("query", &[("query", "ALERTS"), ("time", &range.end.to_string())]);
    let mut alerts: Vec<_> =
        rows.iter().map(|row| row.cells("alertname alertstate instance job_id gpu rank")).collect();
    alerts.sort();
    // Its rate is over five minutes, so it appears only if this test has taken more than one.
    alerts.retain(|alert| alert != "StormlogGpuThrottled pending a 2");
    let expected = [
        "StormlogGpuEccError firing a 1",
        "StormlogGpuHeldIdle pending a notebook 3",
        "StormlogGpuXid firing a 1",
        "StormlogJobHung pending b stuck 1",
        "StormlogMemoryWillRunOut pending b leaky 1",
        "StormlogOutOfMemory firing b greedy",
        "StormlogSlowRank pending a train 2",
    ];
    assert_eq!(alerts, expected);
    let failures = range.prometheus.get("rules", &[]).to_string();
    assert!(!failures.contains("lastError"), "{failures}");
}
