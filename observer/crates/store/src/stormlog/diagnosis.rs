//! Puts a Stormlog diagnose bundle on disk, beside the session that it was made from.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::manifest::{MANIFEST, Manifest, write_json};
use crate::dir::Dir;
use crate::{Error, Owner};

pub struct Diagnosis {
    pub session_id: String,
    pub created_ns: u64,
    pub command_line: String,
    pub risk_detected: bool,
    pub exit_code: u8,
    /// All but the manifest, by name.
    pub files: Vec<(&'static str, String)>,
}

/// Gives the bundle's folder, which is in the output directory `out`.
pub fn write_diagnosis(
    out: &Path,
    owner: Option<Owner>,
    diagnosis: Diagnosis,
) -> Result<PathBuf, Error> {
    let root = Dir::make(out, owner)?;
    let session = Manifest::edit(&root, |manifest| {
        Ok(manifest.sessions.iter().find(|it| it.session_id == diagnosis.session_id).cloned())
    })?;
    let time = UNIX_EPOCH + Duration::from_nanos(diagnosis.created_ns);
    let created = humantime::format_rfc3339_seconds(time).to_string();
    let stem =
        format!("stormlog-diagnose-{}", created.replace(['-', ':', 'Z'], "").replace('T', "-"));
    let names = std::iter::once(stem.clone()).chain((2..).map(|n| format!("{stem}-{n}")));
    let (_, folder) = root.make_new_child(names)?;
    for (name, text) in &diagnosis.files {
        folder.replace(name, text.as_bytes())?;
    }
    let files: Vec<_> = diagnosis.files.iter().map(|&(name, _)| name).chain([MANIFEST]).collect();
    let manifest = json!({
        "schema_version": 2,
        "version": 2,
        "created_iso": created,
        "command_line": diagnosis.command_line,
        "files": files,
        "exit_code": diagnosis.exit_code,
        "risk_detected": diagnosis.risk_detected,
        "native_history_enabled": false,
        "session_id": diagnosis.session_id,
        "session_status": session.as_ref().map(|it| &it.status),
        "session": session,
    });
    write_json(&folder, MANIFEST, Some(&manifest))?;
    Ok(folder.path().into())
}
