//! Writes a diagnose bundle beside the session that it was made from.

use std::path::{Path, PathBuf};

use observer_formats::stormlog::{DiagnoseBundle, MANIFEST};

use super::manifest;
use crate::dir::{FileOwner, WritableDir};
use crate::error::WriteError;

/// Returns the bundle's folder, which is in the output directory `out`.
pub fn write_diagnose_bundle(
    out: &Path,
    owner: Option<FileOwner>,
    bundle: DiagnoseBundle,
) -> Result<PathBuf, WriteError> {
    let root = WritableDir::make(out, owner)?;
    let session = manifest::edit(&root, |manifest| {
        Ok(manifest.sessions.iter().find(|entry| entry.session_id == bundle.session_id).cloned())
    })?;
    let (_, folder) = root.make_new_child(bundle.folder_names())?;
    for (name, text) in &bundle.files {
        folder.replace(name, text.as_bytes())?;
    }
    folder.replace(MANIFEST, bundle.manifest(session.as_ref()).as_bytes())?;
    Ok(folder.path().into())
}
