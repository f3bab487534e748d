//! Reads what Stormlog wrote, as records.
//!
//! `find` says which sessions a path holds. `lines`, `document`, `table` and `bundle` each read one
//! kind of file into `event`s, which `translate` turns into the records that we would have written.

mod bundle;
mod document;
mod event;
mod find;
mod lines;
mod non_finite;
mod scan;
mod table;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::{io, mem, thread};

use observer_model::Record;
use observer_model::units::count;

use self::event::{Event, Who};
pub(super) use self::find::{beside_ours, in_file, under};
use self::scan::{Form, Scan};
use self::translate::Translator;
use super::{Error, Progress, SessionEntry};

/// A tracker's threads write a few events out of turn. This many wait to be put in order.
const WINDOW: usize = 1024;
/// A file in any other order is sorted in memory, at about 130 bytes for each event.
const MAX_SORTED: u64 = 2_000_000;
const BATCH: usize = 1024;

/// Where one of Stormlog's sessions is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recording {
    files: Vec<(PathBuf, Form)>,
    /// Its files are known to hold other sessions too.
    is_shared: bool,
    /// Events that name no session are its own.
    takes_unnamed: bool,
    needs_sorting: bool,
    events: u64,
    ranks: BTreeSet<u32>,
    pub job_id: Option<String>,
    /// What a bundle's rows leave out.
    who: Option<Who>,
    /// The time and size of each failed request, which only OOM bundles tell.
    requests: Vec<(u64, u64)>,
}

impl Recording {
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().map(|it| &it.0)
    }

    pub fn bytes(&self) -> u64 {
        self.files().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum()
    }
}

/// Gives the session's records to `each`, and returns what a person should know about the rest.
pub(super) fn read(
    session: &SessionEntry,
    recording: &Recording,
    progress: &Arc<Progress>,
    each: impl FnMut(Record),
) -> Result<Vec<String>, Error> {
    let failed = |why| Error::Read { path: session.path.clone(), cause: io::Error::other(why) };
    if recording.needs_sorting && recording.events > MAX_SORTED {
        let most = count(MAX_SORTED, "event");
        return Err(failed(format!("it has over {most} that are not in order; sort it by time")));
    }
    let mut translator = Translator::new(&session.id, &recording.requests, each);
    let (mut waiting, mut late) = (VecDeque::<Event>::new(), 0);
    let (sender, batches) = mpsc::sync_channel(8);
    // Parsing takes about as long as the analysis, so each has a thread.
    let mut warnings = thread::scope(|scope| {
        let parser = scope.spawn(move || parse(&session.id, recording, progress, &sender));
        for event in batches.into_iter().flatten() {
            if recording.needs_sorting {
                waiting.push_back(event);
            } else if event.at_ns < translator.now_ns() {
                late += 1;
            } else {
                let later = waiting.iter().rev().take_while(|it| it.at_ns > event.at_ns).count();
                waiting.insert(waiting.len() - later, event);
                if waiting.len() > WINDOW {
                    waiting.pop_front().into_iter().for_each(|it| translator.push(it));
                }
            }
        }
        parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    waiting.make_contiguous().sort_by_key(|it| it.at_ns);
    waiting.into_iter().for_each(|it| translator.push(it));
    if late > 0 {
        warnings.push(format!(
            "{}: skipped {} far out of order; join the segments into one file to have them sorted",
            session.path.display(),
            count(late, "event")
        ));
    }
    if !translator.finish(session.status) && !progress.is_cancelled() {
        let why = warnings.first().map_or(String::new(), |it| format!(" ({it})"));
        return Err(failed(format!("it holds no event{why}")));
    }
    Ok(warnings)
}

fn parse(
    id: &str,
    recording: &Recording,
    progress: &Arc<Progress>,
    sender: &mpsc::SyncSender<Vec<Event>>,
) -> Vec<String> {
    let (mut batch, mut warnings) = (Vec::new(), Vec::new());
    for (path, form) in &recording.files {
        let mut strangers = 0;
        let mut each = |event: Event| {
            match event.who.session_id.as_deref().map_or(recording.takes_unnamed, |it| it == id) {
                true => batch.push(event),
                false => strangers += 1,
            }
            if batch.len() == BATCH {
                let _ = sender.send(mem::replace(&mut batch, Vec::with_capacity(BATCH)));
            }
        };
        warnings.extend(Scan::new(path, recording.who.clone(), progress, &mut each).run(*form));
        if strangers > 0 && !recording.is_shared {
            warnings.push(format!(
                "{}: skipped {} of other sessions; name this file to read them",
                path.display(),
                count(strangers, "event")
            ));
        }
    }
    let _ = sender.send(batch);
    warnings
}
