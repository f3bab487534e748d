//! Writes and removes OOM bundles.

use std::fs::File;

use observer_formats::stormlog::oom_bundle::{DUMPS, FILES};
use observer_formats::stormlog::{ManifestSession, OomDump};
use observer_model::SessionStart;

use crate::dir::WritableDir;
use crate::error::WriteError;
use crate::limits::{BLOCK_BYTES, on_disk};

/// A session keeps this many of its first bundles, which show the cause, and as many of its latest.
pub(crate) const KEPT_AT_EACH_END: usize = 8;

pub(crate) struct WrittenBundle {
    pub name: String,
    /// The room that it takes on disk.
    pub bytes: u64,
    /// What must be synced for it to survive a crash of the host.
    pub files: Vec<File>,
}

/// Writes a session's bundle of this number. `session` is its entry in the sink's manifest.
pub(super) fn write(
    root: &WritableDir,
    dump: &OomDump,
    number: u32,
    start: &SessionStart,
    session: &ManifestSession,
) -> Result<WrittenBundle, WriteError> {
    let dumps = root.make_child(DUMPS)?;
    let (name, folder) = dumps.make_new_child(dump.folder_names(number))?;
    let mut bytes = BLOCK_BYTES;
    // The manifest is written last, so that a bundle that has one is whole.
    for (file, text) in FILES.iter().zip(dump.contents(&name, start, session)).rev() {
        folder.replace(file, text.as_bytes()).inspect_err(|_| remove(&dumps, &name))?;
        bytes += on_disk(text.len() as u64);
    }
    let files = FILES.iter().rev().map(|file| folder.read(file));
    let handles = files.chain([&folder, &dumps].map(WritableDir::handle));
    Ok(WrittenBundle { name, bytes, files: handles.flatten().collect() })
}

/// Removes the files that we would have written, and the folder if that empties it.
pub(crate) fn remove(dumps: &WritableDir, name: &str) {
    if let Ok(folder) = dumps.child(name) {
        for file in FILES {
            folder.remove(file);
        }
    }
    dumps.remove_if_empty(name);
}
