//! Saves a session whose directory is deleted while it runs. The writer's files are still open, and
//! are copied to a new directory at the same path.

use observer_formats::stormlog::OomDump;
use observer_formats::stormlog::oom_bundle::DUMPS;
use observer_journal::layout::SESSIONS;

use super::WriterThread;
use crate::error::WriteError;
use crate::heartbeat::HeartbeatSource;
use crate::stormlog::oom_bundle::{KEPT_AT_EACH_END, WrittenBundle};
use crate::writer::state::SessionLocation;

#[derive(Default)]
pub(super) struct DeletionRecovery {
    /// The first OOMs, each with the name of its bundle.
    dumps: Vec<(OomDump, Option<String>)>,
    was_deleted: bool,
    has_announced_failure: bool,
}

impl DeletionRecovery {
    pub fn keep(&mut self, dump: OomDump, bundle: Option<&WrittenBundle>) {
        if self.dumps.len() < KEPT_AT_EACH_END {
            self.dumps.push((dump, bundle.map(|bundle| bundle.name.clone())));
        }
    }
}

impl WriterThread {
    /// Is called at each flush. It acts only the second time that files are missing, so that whoever
    /// is deleting the directory, or is about to make it again, does not fail because of us.
    pub(super) fn check_for_deletion(&mut self) {
        if self.recovery.was_deleted {
            self.restore_if_deleted();
        }
        self.recovery.was_deleted = self.is_deleted();
    }

    fn is_deleted(&self) -> bool {
        self.journal.is_deleted() || self.sink.is_deleted()
    }

    pub(super) fn restore_if_deleted(&mut self) {
        if !self.is_deleted() {
            return;
        }
        let result = self.restore();
        let path = self.state.location.folder.path().display();
        let start = format!("warning: files of the session {path} were deleted while it ran");
        match &result {
            Ok(()) => self.state.stats.announce(format!("{start}, and have been written again")),
            Err(_) if self.recovery.has_announced_failure => {}
            Err(error) => self.state.stats.announce(format!("{start}, and we {error}")),
        }
        self.recovery.has_announced_failure = self.state.stats.note(result).is_none();
    }

    fn restore(&mut self) -> Result<(), WriteError> {
        let SessionLocation { root, parent, folder, quota, .. } = &self.state.location;
        if folder.is_deleted() {
            parent.redirect(&match quota {
                Some(quota) => quota.sessions()?,
                None => {
                    root.redirect(&root.make_again()?);
                    root.make_child(SESSIONS)?
                }
            });
            folder.redirect(&parent.make_new_child([self.state.id.clone()])?.1);
            folder.give_to_owner();
        }
        self.lock.restore(folder)?;
        if let Some(status_file) = &mut *self.state.status_file() {
            status_file.restore()?;
        }
        self.state.write_heartbeat();
        self.journal.restore()?;
        self.sink.restore()?;
        for (number, (dump, name)) in (1..).zip(&self.recovery.dumps) {
            let is_gone = |name| root.child(DUMPS).and_then(|dumps| dumps.child(name)).is_err();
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
    use observer_journal::SessionStatus;

    use super::*;
    use crate::fixtures::*;
    use crate::{Archive, SessionWriter, StoreLimits};

    #[test]
    fn a_session_whose_files_are_deleted_is_written_again_whole_and_says_so_at_once() {
        for deleted in ["", "observe", "observe/a"] {
            let temp = tempfile::tempdir().unwrap();
            let out = temp.path().join("out");
            let writer =
                create(&out, "a", StoreLimits { segment_bytes: 1, ..StoreLimits::default() });
            let announcements = writer.announcements();
            writer.push(vec![process(1, 7), free(2)]);
            writer.dump(OomDump { reason: "test", ..OomDump::default() });
            wait_until(|| out.join("segment-000002.jsonl").exists());
            wait_until(|| fs::remove_dir_all(out.join(deleted)).is_ok());

            wait_until(|| {
                announcements().iter().any(|announcement| announcement.contains("written again"))
            });
            assert_eq!(session(&out, "a").status, SessionStatus::Running);
            assert_eq!(json(&out.join("observe/a/status.json"))["status"], "running");
            finish(writer, 3);
            assert_eq!(read(&out, "a"), (vec![start("a"), process(1, 7), free(2), end(3)], vec![]));
            assert_eq!(out.join(DUMPS).read_dir().unwrap().count(), 1);
            let manifest = json(&out.join("manifest.json"));
            assert_eq!(manifest["sessions"][0]["status"], "completed");
            let mut listed = manifest["segments"].as_array().unwrap().iter();
            assert!(
                listed.all(|segment| out.join(segment["filename"].as_str().unwrap()).is_file())
            );
        }
    }

    #[test]
    fn an_agents_session_comes_back_as_private_as_it_was() {
        let temp = tempfile::tempdir().unwrap();
        let out = temp.path().join("out");
        let archive = Archive::open(&out, StoreLimits::default()).unwrap();
        let writer =
            SessionWriter::create_in(&archive, &start("a"), Clock::start(), None, 0).unwrap();
        wait_until(|| fs::remove_dir_all(&out).is_ok());
        finish(writer, 1);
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
        let writer = create(&out.path().join("out"), "a", StoreLimits::default());
        wait_until(|| fs::remove_dir_all(out.path().join("out")).is_ok());
        finish(writer, 1);
        assert_eq!(read(&out.path().join("out"), "a").0, [start("a"), end(1)]);
    }
}
