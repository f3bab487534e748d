//! The manifest of an agent's session, which lists that session alone and lies in its folder.
//!
//! The folder's owner can change the file, so the writer keeps its own copy and never reads it.

use std::cell::RefCell;
use std::io::Read;

use serde_json::{Map, json};

use super::manifest::{MANIFEST, Manifest, segment_number};
use crate::dir::Dir;
use crate::{Error, Status};

/// Room for 8,000 segments.
const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// Four times a segment's usual size.
const MAX_RECOUNT_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(super) struct Private(RefCell<Manifest>);

impl Private {
    pub fn new() -> Self {
        Self(Manifest::empty().into())
    }

    /// A change that the disk refuses is undone.
    pub fn edit<T>(
        &self,
        folder: &Dir,
        change: impl FnOnce(&mut Manifest) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut saved = self.0.borrow_mut();
        let mut manifest = saved.clone();
        let result = change(&mut manifest)?;
        if manifest.sessions.len() != saved.sessions.len() {
            manifest.attach(folder, Map::new(), |_| ".".into())?;
        }
        if manifest != *saved {
            manifest.save(folder)?;
            *saved = manifest;
        }
        Ok(result)
    }

    /// Takes segments that are gone off the list, whatever the disk says.
    pub fn forget(&self, folder: &Dir, names: &[String]) -> Result<(), Error> {
        let mut manifest = self.0.borrow_mut();
        manifest.segments.retain(|segment| !names.contains(&segment.filename));
        manifest.save(folder)
    }
}

impl Manifest {
    /// For a session that has no writer: drops what is gone, and ends it with its true count if it
    /// has no end. A file that is not as we left it stays as it is.
    pub(crate) fn mend_private(folder: &Dir, status: Status) -> Option<()> {
        let mut text = Vec::new();
        folder.read_owners(MANIFEST).ok()?.take(MAX_MANIFEST_BYTES).read_to_end(&mut text).ok()?;
        let mut manifest = serde_json::from_slice::<Self>(&text).ok()?;
        let Self { sessions, segments, .. } = &mut manifest;
        let [session] = &mut sessions[..] else { return None };
        let (listed, is_open) = (segments.len(), session.status == json!(Status::Running));
        // Only one of our names is sure to lie inside the folder.
        segments.retain(|it| {
            segment_number(&it.filename).is_some() && folder.stat(&it.filename).is_some()
        });
        if is_open {
            session.status = json!(status);
            session.ended_at_ns =
                segments.last_mut().and_then(|it| it.recount(folder, MAX_RECOUNT_BYTES));
        }
        if is_open || segments.len() != listed {
            manifest.save(folder).ok()?;
        }
        Some(())
    }
}
