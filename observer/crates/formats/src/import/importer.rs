//! What an importer implements.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use observer_journal::{ReadProgress, SessionEntry};

use super::input_file::InputFile;

/// Makes an importer for one search.
pub(super) type NewImporter = fn() -> Box<dyn Importer>;

/// Knows the files of one tool. A search offers it files one by one, in order of name, and asks for
/// its sessions at the end. So one session can span files, such as a trace for each rank.
///
/// Each session has an [`ImportedSession`](observer_journal::ImportedSession), which gives the
/// records when a command asks for them.
pub trait Importer {
    /// Decides by the file's content whether it is this tool's, and if so remembers it.
    fn add_file(&mut self, file: &InputFile) -> FileMatch;

    /// Is called before a folder's files are offered, for a tool that describes them in a manifest.
    fn add_folder(&mut self, _folder: &Path, _progress: &Arc<ReadProgress>) -> FolderMatch {
        FolderMatch::Files(BTreeSet::new())
    }

    /// Is called for one of our own output directories, to which the tool may have added sessions.
    /// The files in it are not offered.
    fn add_output_directory(&mut self, _folder: &Path) {}

    fn into_sessions(self: Box<Self>) -> Vec<SessionEntry>;
}

/// What an importer makes of a file.
pub enum FileMatch {
    /// The file is offered to the next importer.
    Unknown,
    Taken,
    /// The file looks like this tool's, but gives no session. If nothing else gives one, the user is
    /// told this reason, which should say what to do.
    Refused(String),
}

/// What an importer makes of a folder.
pub enum FolderMatch {
    /// The importer has dealt with the whole folder, so it is not searched.
    Taken,
    /// The same, but the folder gives no session, for this reason.
    Refused(String),
    /// The importer has dealt with the files of these names, and the others are offered.
    Files(BTreeSet<String>),
}
