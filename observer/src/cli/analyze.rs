//! `analyze`: a recorded session's summary.

use std::path::PathBuf;

use super::{Error, capture::DEFAULT_OUT, job, print};
use crate::{
    analysis::Severity,
    present::{report, text},
    store::{self, SessionEntry},
};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    /// Output directories, or sessions' own folders. The hosts of one job are joined
    #[arg(value_name = "DIR", default_value = DEFAULT_OUT)]
    dirs: Vec<PathBuf>,
    /// The session's id, or the start of it [default: the newest]
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Print a Stormlog report.json
    #[arg(long)]
    json: bool,
    /// Exit with 3 if a finding is at least this severe
    #[arg(long, value_name = "SEVERITY", value_enum, default_value = "warning")]
    fail_on: Severity,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let dirs = arguments.dirs.iter().map(|dir| store::list_sessions(dir));
    let dirs = dirs.collect::<Result<Vec<_>, _>>()?;
    let sessions = dirs.concat();
    let chosen = choose(&sessions, arguments.session.as_deref())?;
    let summary = job::read(chosen, &dirs)?;
    print(&if arguments.json {
        report::json(&summary, "analyze", arguments.fail_on)
    } else {
        text::summary(&summary)
    })?;
    Ok(summary.exit_code(arguments.fail_on))
}

fn choose<'a>(sessions: &'a [SessionEntry], id: Option<&str>) -> Result<&'a SessionEntry, Error> {
    let prefix = id.unwrap_or_default().trim();
    let matching = || sessions.iter().filter(|it| it.id.starts_with(prefix));
    match matching().max_by_key(|it| it.started_ns) {
        Some(newest) if id.is_none() || matching().all(|it| it.id == newest.id) => Ok(newest),
        Some(_) => {
            Err(Error::Input(format!("several sessions start with {prefix}; give more of the id")))
        }
        None => {
            let newest: Vec<&str> =
                sessions.iter().rev().take(3).map(|it| it.id.as_str()).collect();
            Err(Error::Input(format!(
                "no session starts with {prefix}; the newest are {}",
                newest.join(", ")
            )))
        }
    }
}
