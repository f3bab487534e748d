//! `query`, `export`, `report` and `anonymize`, on sessions with known answers.

mod replayed;

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

const GIB: u64 = 1 << 30;

/// Rank `n` holds `n + 1` GiB, and launches 100 kernels in its first second and 200 in its fourth.
/// Rank 1 then asks for too much.
fn two_ranks(options: &str) -> TestBed {
    let bed = TestBed::new();
    let rank = |n: u32| {
        let (hold, end) = (format!("alloc a {}G", n + 1), ["sleep 1", "alloc b 64G"][n as usize]);
        let first = ["mark early", &hold, "kernel first", "launch 100", "sleep 3000"];
        nccl_rank(
            n,
            2,
            &[&first[..], &["mark late", "kernel second", "launch 200", "sleep 1200", end]]
                .concat(),
        )
    };
    bed.run(&format!("--budget off {options}"), &together([rank(0), rank(1)]));
    bed
}

fn query(bed: &TestBed, what: &str, key: &str) -> Value {
    let rows = RunOutput::of(&mut bed.observer(&format!("query {what} --json"))).ok().json();
    list(&rows).iter().map(|row| row[key].clone()).collect()
}

#[test]
fn the_same_session_gives_the_same_bytes_and_run_leaves_the_same_page() {
    let bed = two_ranks("");
    let outputs = ["a", "b"].map(|folder| {
        for format in ["perfetto", "pprof", "csv", "figure --panels memory,launches --width double"]
        {
            RunOutput::of(
                &mut bed
                    .observer(&format!("export --out {folder}/{} --format {format}", &format[..3])),
            )
            .ok();
        }
        RunOutput::of(&mut bed.observer(&format!("report --out {folder}/page.html"))).ok();
        let mut files = files_under(bed.path(folder));
        files.sort();
        Vec::from_iter(files.iter().map(|path| fs::read(path).unwrap()))
    });
    assert!(outputs[0].len() == 9 && outputs[0] == outputs[1]);
    let read = |path: &str| fs::read(bed.path(path)).unwrap();
    assert!(read("a/page.html") == fs::read(bed.session().join("report.html")).unwrap());

    let png = read("a/fig.png");
    assert_eq!(png[16..20], 2100_u32.to_be_bytes(), "7 inches at 300 dpi");
    assert!(png.windows(8).any(|bytes| bytes == [*b"pHYs", 11_811_u32.to_be_bytes()].concat()));
    let caption = String::from_utf8(read("a/fig.txt")).unwrap();
    assert!(
        caption.contains("of 2 ranks") && caption.contains("2.0 GiB (traced allocations"),
        "{caption}"
    );
    let csv = String::from_utf8(read("a/csv")).unwrap();
    assert!(csv.contains(&format!(",1,,traced,bytes,{0},{0}\n", 2 * GIB)));
}

#[test]
fn an_anonymous_copy_has_the_same_findings_and_none_of_the_names() {
    let bed = two_ranks("--label team=visionaries --job-id job-xyzzy --run-id plugh");
    let before = bed.report();
    RunOutput::of(&mut bed.observer("anonymize stormlog-out --out copy")).ok();
    let after = RunOutput::of(&mut bed.observer("analyze copy --json")).json();
    let essence = |report: &Value| {
        let findings = list(&report["findings"]).iter();
        Vec::from_iter(
            findings
                .map(|finding| json!([finding["title"], finding["severity"], finding["metrics"]])),
        )
    };
    assert!(!essence(&before).is_empty());
    assert_eq!(essence(&after), essence(&before));

    let payload = &before["payload"];
    let host = format!("\"{}\"", payload["session"]["host"].as_str().unwrap());
    let [id, uuid] =
        [&payload["session"]["id"], &payload["devices"][1]["uuid"]].map(|id| id.as_str().unwrap());
    let project = fs::canonicalize(source("..")).unwrap().display().to_string();
    for file in files_under(bed.path("copy")) {
        let bytes = fs::read(&file).unwrap();
        let text = String::from_utf8(zstd::decode_all(&bytes[..]).unwrap_or(bytes)).unwrap();
        for secret in
            ["visionaries", "xyzzy", "plugh", &host, id, uuid, &project, "/usr/", "/sys/", "\"/lib"]
        {
            assert!(!text.contains(secret), "{secret} in {}", file.display());
        }
    }
    assert_eq!(RunOutput::of(&mut bed.observer("anonymize stormlog-out --out copy")).code, Some(5));
}

#[test]
fn a_path_with_nothing_to_read_exits_5_and_leaves_the_output_alone() {
    let bed = TestBed::new();
    fs::create_dir(bed.path("empty")).unwrap();
    fs::write(bed.path("log.jsonl"), "{\"timestamp\": 1}\n").unwrap();
    fs::write(bed.path("kept"), "old").unwrap();
    let commands = [
        "analyze",
        "query ooms",
        "report --out kept",
        "export --format csv --out kept",
        "anonymize --out new",
    ];
    for (path, why) in [
        ("empty", "no session to read"),
        ("missing", "No such file"),
        ("log.jsonl", "figure for memory"),
    ] {
        for command in commands {
            let output = RunOutput::of(&mut bed.observer(&format!("{command} {path}")));
            assert!(
                output.code == Some(5) && output.stderr.contains(why),
                "{command} {path}: {output:?}"
            );
        }
    }
    assert_eq!(fs::read_to_string(bed.path("kept")).unwrap(), "old");
}

#[test]
fn a_file_that_was_not_named_is_replaced_only_if_it_is_as_we_wrote_it() {
    let bed = TestBed::new();
    let code =
        |arguments: &str| RunOutput::of(bed.observer(arguments).arg(source("sessions/v1"))).code;
    let figure = "export --format figure --out results";
    for (name, command) in [("results.csv", figure), ("report.html", "report")] {
        fs::write(bed.path(name), "mine").unwrap();
        assert_eq!(code(command), Some(5));
        assert_eq!(fs::read_to_string(bed.path(name)).unwrap(), "mine");
    }
    assert_eq!(files_under(bed.path("")).len(), 2);
    assert_eq!([code("report --out report.html"), code("report")], [Some(0); 2]);

    fs::remove_file(bed.path("results.csv")).unwrap();
    assert_eq!([code(figure), code(&format!("{figure} --until 1s"))], [Some(0); 2]);
    fs::write(bed.path("results.txt"), "A caption of my own.").unwrap();
    assert_eq!(code(figure), Some(5));
}

#[test]
fn launches_from_before_the_probes_make_a_total_an_estimate() {
    let bed = TestBed::new();
    bed.run_attached("", &script(&["launch 975", "ready", "launch 25"]));
    assert_eq!(query(&bed, "summary", "launches"), json!([25]));
    assert_eq!(query(&bed, "summary", "estimated"), json!([true]));
}

#[test]
fn an_export_is_never_written_over_the_journal() {
    let bed = TestBed::new();
    bed.run("", &script(&["alloc a 1G", "sleep 300"])).ok();
    let segment = &bed.segments()[0];
    let before = fs::read(segment).unwrap();
    let output = RunOutput::of(bed.observer("export --format csv --out").arg(segment));
    assert!(output.stderr.contains("is the input"), "{}", output.stderr);
    assert_eq!(fs::read(segment).unwrap(), before);
}
