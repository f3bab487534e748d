//! Reads one of Stormlog's sessions, with its events in order of time.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::{io, mem, thread};

use observer_journal::{ImportedSession, ReadError, ReadProgress, SessionEntry};
use observer_model::Record;
use observer_model::units::count;

use super::event::{EventOrigin, ImportedEvent};
use super::syntax::FileSyntax;
use super::translate::EventTranslator;
use crate::import::input_file::InputFile;

/// A tracker's threads write a few events out of turn. This many wait to be put in order.
const REORDER_EVENTS: usize = 1024;
/// A file in any other order is sorted in memory, at about 130 bytes for each event.
const MAX_SORTED_EVENTS: u64 = 2_000_000;
/// The parsing thread hands over this many events at a time.
const BATCH_EVENTS: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct StormlogSession {
    pub files: Vec<(PathBuf, FileSyntax)>,
    /// Whether other sessions in its files were listed too, so that skipping them needs no warning.
    pub shares_its_files: bool,
    /// Whether events that name no session belong to this one.
    pub takes_unnamed_events: bool,
    pub needs_sorting: bool,
    pub events: u64,
    pub ranks: BTreeSet<u32>,
    pub job_id: Option<String>,
    /// For a bundle: what its manifest says and its rows leave out.
    pub bundle_origin: Option<EventOrigin>,
    /// The time and size of each failed allocation, which only OOM bundles tell.
    pub failed_requests: Vec<(u64, u64)>,
}

impl ImportedSession for StormlogSession {
    fn files(&self) -> Vec<&Path> {
        self.files.iter().map(|(path, _)| path.as_path()).collect()
    }

    fn job_id(&self) -> Option<String> {
        self.job_id.clone()
    }

    fn read(
        &self,
        entry: &SessionEntry,
        progress: &Arc<ReadProgress>,
        each: &mut dyn FnMut(Record),
    ) -> Result<Vec<String>, ReadError> {
        let failed = |why| ReadError::Io { path: entry.path.clone(), cause: io::Error::other(why) };
        if self.needs_sorting && self.events > MAX_SORTED_EVENTS {
            let most = count(MAX_SORTED_EVENTS, "event");
            return Err(failed(format!(
                "it has over {most} that are not in order; sort it by time"
            )));
        }
        let mut translator = EventTranslator::new(&entry.id, &self.failed_requests, each);
        let (mut waiting, mut late) = (VecDeque::<ImportedEvent>::new(), 0);
        let (sender, batches) = mpsc::sync_channel(8);
        // Parsing takes about as long as the analysis, so each has a thread.
        let mut warnings = thread::scope(|scope| {
            let parser = scope.spawn(move || self.parse(&entry.id, progress, &sender));
            for event in batches.into_iter().flatten() {
                if self.needs_sorting {
                    waiting.push_back(event);
                } else if event.at_ns < translator.now_ns() {
                    late += 1;
                } else {
                    let later = waiting.iter().rev().take_while(|other| other.at_ns > event.at_ns);
                    waiting.insert(waiting.len() - later.count(), event);
                    if waiting.len() > REORDER_EVENTS
                        && let Some(oldest) = waiting.pop_front()
                    {
                        translator.push(oldest);
                    }
                }
            }
            parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        waiting.make_contiguous().sort_by_key(|event| event.at_ns);
        for event in waiting {
            translator.push(event);
        }
        if late > 0 {
            warnings.push(format!(
                "{}: skipped {} far out of order; join the segments into one file to have them sorted",
                entry.path.display(),
                count(late, "event")
            ));
        }
        if !translator.finish(entry.status) && !progress.is_cancelled() {
            let why = warnings.first().map_or(String::new(), |warning| format!(" ({warning})"));
            return Err(failed(format!("it holds no event{why}")));
        }
        Ok(warnings)
    }
}

impl StormlogSession {
    /// Sends the events of session `id` in the order of the files, and returns the warnings.
    fn parse(
        &self,
        id: &str,
        progress: &Arc<ReadProgress>,
        sender: &mpsc::SyncSender<Vec<ImportedEvent>>,
    ) -> Vec<String> {
        let (mut batch, mut warnings) = (Vec::new(), Vec::new());
        for (path, syntax) in &self.files {
            let mut of_others = 0;
            let mut each = |event: ImportedEvent| {
                let named = event.origin.session_id.as_deref();
                if named.map_or(self.takes_unnamed_events, |named| named == id) {
                    batch.push(event);
                } else {
                    of_others += 1;
                }
                if batch.len() == BATCH_EVENTS {
                    let _ = sender.send(mem::replace(&mut batch, Vec::with_capacity(BATCH_EVENTS)));
                }
            };
            let file = InputFile::new(path, progress);
            warnings.extend(syntax.read(&file, self.bundle_origin.as_ref(), &mut each));
            if of_others > 0 && !self.shares_its_files {
                warnings.push(format!(
                    "{}: skipped {} of other sessions; name this file to read them",
                    path.display(),
                    count(of_others, "event")
                ));
            }
        }
        let _ = sender.send(batch);
        warnings
    }
}
