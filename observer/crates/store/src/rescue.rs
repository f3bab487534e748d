//! Saves a session whose directory is deleted while it runs. The writer's files are still open, and
//! are copied to a new directory at the same path.

use super::dumps::EACH_END;
use super::format::SESSIONS;
use super::scribe::Scribe;
use super::stormlog::dump::{DUMPS, Written};
use super::writer::Home;
use super::{Dump, Error};

/// Makes the files again that are not the scribe's: the lock and the heartbeat.
pub(super) type RestoreOthers<'a> = &'a dyn Fn() -> Result<(), Error>;

#[derive(Default)]
pub(super) struct Rescue {
    /// The first OOMs, each with the name of its bundle.
    dumps: Vec<(Dump, Option<String>)>,
    was_deleted: bool,
    has_said_failure: bool,
}

impl Rescue {
    pub fn keep(&mut self, dump: Dump, bundle: Option<&Written>) {
        if self.dumps.len() < EACH_END {
            self.dumps.push((dump, bundle.map(|it| it.name.clone())));
        }
    }
}

impl Scribe {
    /// At each flush. It acts only at the second look, so that whoever is deleting the directory,
    /// or is about to make it again, does not fail because of us.
    pub fn look_for_deletion(&mut self, others: RestoreOthers) {
        if self.rescue.was_deleted {
            self.save_if_deleted(others);
        }
        self.rescue.was_deleted = self.is_deleted();
    }

    fn is_deleted(&self) -> bool {
        self.journal.is_deleted() || self.sink.is_deleted()
    }

    pub fn save_if_deleted(&mut self, others: RestoreOthers) {
        if !self.is_deleted() {
            return;
        }
        let result = self.restore(others);
        let path = self.home.folder.path().display();
        let start = format!("warning: files of the session {path} were deleted while it ran");
        match &result {
            Ok(()) => self.tally.announce(format!("{start}, and have been written again")),
            Err(_) if self.rescue.has_said_failure => {}
            Err(error) => self.tally.announce(format!("{start}, and we {error}")),
        }
        self.rescue.has_said_failure = self.tally.note(result).is_none();
    }

    fn restore(&mut self, others: RestoreOthers) -> Result<(), Error> {
        let Home { root, parent, folder, account, .. } = &self.home;
        if folder.is_deleted() {
            parent.redirect(&match account {
                Some(account) => account.sessions()?,
                None => {
                    root.redirect(&root.make_again()?);
                    root.make_child(SESSIONS)?
                }
            });
            folder.redirect(&parent.make_new_child([self.id.clone()])?.1);
            folder.hand_over();
        }
        others()?;
        self.journal.restore()?;
        self.sink.restore()?;
        for (number, (dump, name)) in (1..).zip(&self.rescue.dumps) {
            let is_gone = |name| root.child(DUMPS).and_then(|it| it.child(name)).is_err();
            if name.as_ref().is_some_and(is_gone) {
                self.sink.write_bundle(dump, number);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use observer_host::Clock;

    use super::*;
    use crate::fixtures::*;
    use crate::{Archive, Limits, Status};

    #[test]
    fn a_session_whose_files_are_deleted_is_written_again_whole_and_says_so_at_once() {
        for deleted in ["", "observe", "observe/a"] {
            let temp = tempfile::tempdir().unwrap();
            let out = temp.path().join("out");
            let writer = create(&out, "a", Limits { segment_bytes: 1, ..Limits::default() });
            let announcements = writer.announcements();
            writer.push(vec![process(1, 7), free(2)]);
            writer.dump(Dump { reason: "test", ..Dump::default() });
            wait_until(|| out.join("segment-000002.jsonl").exists());
            wait_until(|| fs::remove_dir_all(out.join(deleted)).is_ok());

            wait_until(|| announcements().iter().any(|it| it.contains("written again")));
            assert_eq!(session(&out, "a").status, Status::Running);
            assert_eq!(json(&out.join("observe/a/status.json"))["status"], "running");
            writer.finish(vec![end(3)], |_| "{}".into()).unwrap();
            assert_eq!(read(&out, "a"), (vec![start("a"), process(1, 7), free(2), end(3)], vec![]));
            assert_eq!(out.join(DUMPS).read_dir().unwrap().count(), 1);
            let manifest = json(&out.join("manifest.json"));
            assert_eq!(manifest["sessions"][0]["status"], "completed");
            let mut listed = manifest["segments"].as_array().unwrap().iter();
            assert!(listed.all(|it| out.join(it["filename"].as_str().unwrap()).is_file()));
        }
    }

    #[test]
    fn an_agents_session_comes_back_as_private_as_it_was() {
        let temp = tempfile::tempdir().unwrap();
        let out = temp.path().join("out");
        let archive = Archive::open(&out, Limits::default()).unwrap();
        let writer = archive.writer(&start("a"), Clock::start(), None, 0).unwrap();
        wait_until(|| fs::remove_dir_all(&out).is_ok());
        writer.finish(vec![end(1)], |_| "{}".into()).unwrap();
        assert_eq!(read(&out, "a"), (vec![start("a"), end(1)], vec![]));
        assert_eq!(out.join("observe/a").metadata().unwrap().mode() & 0o077, 0);
        assert_eq!(
            json(&out.join("observe/a/manifest.json"))["sessions"][0]["status"],
            "completed"
        );
    }

    #[test]
    fn a_directory_that_is_deleted_just_before_the_end_is_saved_too() {
        let out = tempfile::tempdir().unwrap();
        let writer = create(&out.path().join("out"), "a", Limits::default());
        wait_until(|| fs::remove_dir_all(out.path().join("out")).is_ok());
        writer.finish(vec![end(1)], |_| "{}".into()).unwrap();
        assert_eq!(read(&out.path().join("out"), "a").0, [start("a"), end(1)]);
    }
}
