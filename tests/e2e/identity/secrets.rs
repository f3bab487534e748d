//! What a session's files hold of a job's secrets, and an anonymous copy of its machines.

use crate::harness::*;

fn all_text(folder: &str) -> String {
    let text = |path| {
        let bytes = std::fs::read(path).unwrap();
        String::from_utf8_lossy(&zstd::decode_all(&*bytes).unwrap_or(bytes)).into_owned()
    };
    files_under(folder).into_iter().map(text).collect()
}

#[test]
fn no_file_holds_a_secret_and_no_anonymous_copy_a_machine() {
    let bed = TestBed::new();
    let markers = "get https://store.example/a?sig=sesame0\nsync 192.0.2.7\nask db.acme.internal\n\
                   {'peer': 'olympus'}\n";
    std::fs::write(bed.path("lines"), markers).unwrap();
    let arguments = "job --api-key sesame1 sesame2 -u me:sesame3 -p sesame4 AccountKey=sesame5 \
                     https://hooks.slack.com/services/sesame6 Zx9Qw8Er7Ty6Ui5sesame7Op4As3Df2 -p 8000";
    let mut words = vec!["sh", "-c", r#"cat lines >> "$STORMLOG_MARKERS"; sleep 0.2; true"#];
    words.extend(arguments.split(' '));
    let output = bed.run("--no-ebpf", &words).ok();
    let stored = all_text(&bed.out()) + &output.stderr;
    assert_eq!(stored.split("sesame").nth(1).map(|rest| &rest[..1]), None);

    RunOutput::of(&mut bed.observer("anonymize stormlog-out --out copy")).ok();
    let copy = all_text(&bed.path("copy"));
    for name in ["store.example", "192.0.2.7", "db.acme", "olympus", "-p 8000"] {
        assert!(stored.contains(name) && !copy.contains(name), "{name}");
    }
}
