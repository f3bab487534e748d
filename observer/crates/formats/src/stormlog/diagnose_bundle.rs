//! Stormlog's diagnose bundle: a folder of reports on one short session.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::MANIFEST;
use super::json::ascii_line;
use super::manifest::ManifestSession;

pub struct DiagnoseBundle {
    pub session_id: String,
    pub created_ns: u64,
    pub command_line: String,
    pub risk_detected: bool,
    pub exit_code: u8,
    /// The name and contents of each file but the manifest.
    pub files: Vec<(&'static str, String)>,
}

impl DiagnoseBundle {
    /// The names to try for its folder, in order.
    pub fn folder_names(&self) -> impl Iterator<Item = String> + use<> {
        let time = self.created().replace(['-', ':', 'Z'], "").replace('T', "-");
        let stem = format!("stormlog-diagnose-{time}");
        std::iter::once(stem.clone()).chain((2..).map(move |number| format!("{stem}-{number}")))
    }

    /// The contents of its manifest. `session` is the session's entry in the sink's manifest.
    pub fn manifest(&self, session: Option<&ManifestSession>) -> String {
        let files: Vec<_> = self.files.iter().map(|&(name, _)| name).chain([MANIFEST]).collect();
        ascii_line(&json!({
            "schema_version": 2,
            "version": 2,
            "created_iso": self.created(),
            "command_line": self.command_line,
            "files": files,
            "exit_code": self.exit_code,
            "risk_detected": self.risk_detected,
            "native_history_enabled": false,
            "session_id": self.session_id,
            "session_status": session.map(|session| &session.status),
            "session": session,
        }))
    }

    fn created(&self) -> String {
        let time = UNIX_EPOCH + Duration::from_nanos(self.created_ns);
        humantime::format_rfc3339_seconds(time).to_string()
    }
}
