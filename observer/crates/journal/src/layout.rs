//! The names of the files and folders in an output directory.

use std::path::Path;

/// The folder of sessions, inside the output directory.
pub const SESSIONS: &str = "observe";
/// A writer locks this file for as long as its session runs.
pub const LOCK: &str = "lock";
pub const STATUS: &str = "status.json";
pub const REPORT: &str = "report.json";
pub const PAGE: &str = "report.html";
/// For `stormlog infer analyze`: requests, and samples of the server. They do not end in `.jsonl`,
/// because Stormlog would then take them for segments of the sink that they are in.
pub const INFER: [&str; 2] = ["infer.ndjson", "server-telemetry.ndjson"];
/// This file lies beside an agent's sessions, and so shows that an agent uses the directory.
pub const AGENT_LOCK: &str = "agent.lock";

/// The name of one file of a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub number: u32,
    /// Whether the writer has finished it. Until then, its name ends in `.part`.
    pub sealed: bool,
}

impl SegmentName {
    pub fn parse(name: &str) -> Option<Self> {
        let number = name.split('.').next()?.parse().ok()?;
        let parsed = Self { number, sealed: !name.ends_with(".part") };
        (parsed.file() == name).then_some(parsed)
    }

    pub fn file(self) -> String {
        format!("{:06}.jsonl.zst{}", self.number, if self.sealed { "" } else { ".part" })
    }
}

pub fn is_journal_file(path: &Path) -> bool {
    path.file_name().and_then(|name| SegmentName::parse(name.to_str()?)).is_some()
}

/// Whether a session id is fit to be a folder's name, and to be printed.
pub fn is_session_id(id: &str) -> bool {
    id.starts_with(|character: char| character.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn a_segments_name_parses_back_and_no_longer_name_does(
            number: u32,
            sealed: bool,
            extra in "[+ ./a-z]{1,4}",
        ) {
            let segment = SegmentName { number, sealed };
            prop_assert_eq!(SegmentName::parse(&segment.file()), Some(segment));
            prop_assert_eq!(SegmentName::parse(&format!("{extra}{}", segment.file())), None);
            prop_assert_eq!(SegmentName::parse(&format!("{}{extra}", segment.file())), None);
        }
    }
}
