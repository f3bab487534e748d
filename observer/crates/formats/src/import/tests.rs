//! A whole importer for a made-up tool, which shows all that a new one needs.
//!
//! The tool writes a file for each rank. Its first line is `toy 1`, and each other line is the time
//! at which a process started, and its pid.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, Write};
use std::path::PathBuf;

use flate2::write::GzEncoder;
use observer_journal::testing::{process, start};
use observer_journal::{ImportedSession, SessionStatus};
use observer_model::Record;

use super::*;

/// The files that it has taken, by folder.
#[derive(Default)]
struct ToyImporter(BTreeMap<PathBuf, Vec<PathBuf>>);

impl Importer for ToyImporter {
    fn add_file(&mut self, file: &InputFile) -> FileMatch {
        if file.head().starts_with(b"toy 1\n") {
            self.0.entry(file.path.with_file_name("")).or_default().push(file.path.into());
            FileMatch::Taken
        } else if file.head().starts_with(b"toy ") {
            FileMatch::Refused("export it as version 1".into())
        } else {
            FileMatch::Unknown
        }
    }

    fn into_sessions(self: Box<Self>) -> Vec<SessionEntry> {
        let session = |(path, files)| SessionEntry {
            id: "toy".into(),
            path,
            started_ns: 0,
            status: SessionStatus::Completed,
            owner: None,
            imported: Some(Arc::new(ToySession(files))),
        };
        self.0.into_iter().map(session).collect()
    }
}

#[derive(Debug)]
struct ToySession(Vec<PathBuf>);

impl ImportedSession for ToySession {
    fn files(&self) -> Vec<&Path> {
        self.0.iter().map(PathBuf::as_path).collect()
    }

    fn read(
        &self,
        session: &SessionEntry,
        progress: &Arc<ReadProgress>,
        each: &mut dyn FnMut(Record),
    ) -> Result<Vec<String>, ReadError> {
        each(start(&session.id));
        for path in &self.0 {
            for line in InputFile::new(path, progress).open_decompressed().unwrap().lines().skip(1)
            {
                let line = line.unwrap();
                let (ms, pid) = line.split_once(' ').unwrap();
                each(process(ms.parse().unwrap(), pid.parse().unwrap()));
            }
        }
        Ok(Vec::new())
    }
}

fn find(path: &Path) -> Result<Vec<SessionEntry>, ReadError> {
    let toy: NewImporter = || Box::<ToyImporter>::default();
    search::find(path, &[&[toy], IMPORTERS].concat(), &Arc::default())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_new_importer_gets_its_ranks_files_by_content_and_stormlog_gets_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, contents: &[u8]| fs::write(folder.path().join(name), contents).unwrap();
    write("rank0.json", b"toy 1\n1 40\n");
    write("rank1", &gzip("toy 1\n2 41\n"));
    write("stormlog.json", br#"{"session_id": "theirs", "timestamp": 5, "memory_mb": 1}"#);

    let sessions = find(folder.path()).unwrap();
    assert_eq!(Vec::from_iter(sessions.iter().map(|session| &session.id)), ["toy", "theirs"]);
    let (mut records, progress) = (Vec::new(), Arc::default());
    sessions[0].read_with(&progress, |record| records.push(record)).unwrap();
    assert_eq!(records, [start("toy"), process(1, 40), process(2, 41)]);
    assert_eq!(progress.bytes(), sessions[0].bytes());

    let named = folder.path().join("rank1");
    assert_eq!(find(&named).unwrap()[0].imported_files(), [&named]);
}

#[test]
fn an_importers_reason_for_refusing_a_file_reaches_the_user() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rank0.json"), "toy 2\n").unwrap();
    let error = find(folder.path()).unwrap_err().to_string();
    assert!(error.ends_with(": export it as version 1"), "{error}");
}

#[test]
fn a_gzip_file_that_is_cut_short_is_known_by_its_start() {
    let folder = tempfile::tempdir().unwrap();
    let lines: String = (0..5_000).map(|ms| format!("{ms} 40\n")).collect();
    let whole = gzip(&format!("toy 1\n{lines}"));
    fs::write(folder.path().join("rank0"), &whole[..whole.len() / 2]).unwrap();
    assert_eq!(find(folder.path()).unwrap()[0].id, "toy");
}

#[test]
fn a_report_saved_outside_an_output_folder_does_not_stand_for_its_neighbours() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("rank0"), "toy 1\n1 40\n").unwrap();
    for (name, contents) in [("report.html", "<!doctype html>"), ("report.json", "{}")] {
        fs::write(folder.path().join(name), contents).unwrap();
        assert!(find(&folder.path().join(name)).is_err(), "{name}");
    }
}
