//! `query`: tables over any number of sessions.

use std::io::{
    BufWriter, IsTerminal, Write, {self},
};

use clap::builder::PossibleValuesParser;
use observer_analysis::{Picture, Severity, Window};
use observer_model::KINDS;
use observer_report::query::events;
use observer_report::table::{Rows, Table};
use observer_report::{query, report};
use observer_store::{Progress, SessionEntry};
use serde_json::Value;

use super::input::{
    Inputs, Stretch, {self},
};
use super::{Error, say};

/// Peaks are exact at any number of columns.
const COLUMNS: usize = 64;

#[derive(clap::Subcommand)]
pub(super) enum Arguments {
    /// One row for each session
    Sessions(Common),
    /// The records themselves
    Events {
        #[command(flatten)]
        common: Common,
        /// Only records of this type. May repeat
        #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(KINDS), hide_possible_values = true)]
        kind: Vec<String>,
    },
    /// Peaks and totals
    Summary {
        #[command(flatten)]
        common: Common,
        #[arg(long, value_enum, default_value = "session")]
        group_by: Group,
    },
    /// Each process that ran out of memory, and how often
    Ooms {
        #[command(flatten)]
        common: Common,
        /// Only failed allocations, or only kills by the kernel
        #[arg(long, value_delimiter = ',', value_parser = ["oom", "host_oom_kill"])]
        kind: Vec<String>,
    },
    /// Launches by kernel
    Kernels(Common),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Group {
    Session,
    Rank,
    Phase,
}

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Common {
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    stretch: Stretch,
    /// Only this rank. May repeat
    #[arg(long, value_delimiter = ',', value_name = "N")]
    rank: Vec<u32>,
    /// At most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print a JSON array, in bytes and nanoseconds
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV, in bytes and nanoseconds
    #[arg(long)]
    csv: bool,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let result = match arguments {
        Arguments::Sessions(common) => {
            common.table(&query::SESSIONS, |table, it| common.session(table, it))
        }
        Arguments::Events { common, kind } => common.events(kind),
        Arguments::Summary { common, group_by } => match group_by {
            Group::Session => common.pictures(&query::TOTALS, Some(COLUMNS), query::by_session),
            Group::Rank => common.pictures(&query::TOTALS, Some(COLUMNS), query::by_rank),
            Group::Phase => common.pictures(&query::PHASES, None, query::by_phase),
        },
        Arguments::Ooms { common, kind } => {
            common.pictures(&query::OOMS, None, |table, it, ranks| {
                query::ooms(table, it, ranks, kind)
            })
        }
        Arguments::Kernels(common) => common.pictures(&query::KERNELS, None, query::kernels),
    };
    match result {
        // A reader such as `head` may stop early.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(0),
        result => result.map(|()| 0),
    }
}

impl Common {
    /// `None` for a table in words.
    fn rows<W: Write>(&self, out: W, keys: &[&'static str]) -> io::Result<Option<Rows<W>>> {
        Ok(match (self.json, self.csv) {
            (true, _) => Some(Rows::json(out, keys)),
            (_, true) => Some(Rows::csv(out, keys)?),
            _ => None,
        })
    }

    /// A session that cannot be read costs a warning, unless there is no other.
    fn each_session(
        &self,
        sessions: &[SessionEntry],
        mut each: impl FnMut(&SessionEntry) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut unread = 0;
        for session in sessions {
            match each(session) {
                Err(Error::Store(error)) if unread + 1 < sessions.len() => {
                    say(&format!("warning: {error}"));
                    unread += 1;
                }
                result => result?,
            }
        }
        Ok(())
    }

    fn table(
        &self,
        keys: &[&'static str],
        mut add: impl FnMut(&mut Table, &SessionEntry) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut table, limit) = (Table::new(keys), self.limit.unwrap_or(usize::MAX));
        self.each_session(&self.inputs.all()?, |it| {
            if table.rows.len() < limit { add(&mut table, it) } else { Ok(()) }
        })?;
        table.rows.truncate(limit);
        let mut out = BufWriter::new(io::stdout().lock());
        let Some(mut rows) = self.rows(&mut out, keys)? else {
            if table.rows.is_empty() {
                say("no rows");
            }
            // The path is for programs: a person has just typed it.
            let keys: Vec<_> = keys.iter().copied().filter(|&it| it != "path").collect();
            table.only(&keys).write_text(&mut out)?;
            return Ok(out.flush()?);
        };
        table.rows.iter().try_for_each(|row| rows.write(row))?;
        Ok(rows.finish()?)
    }

    fn pictures(
        &self,
        keys: &[&'static str],
        columns: Option<usize>,
        add: impl Fn(&mut Table, &Picture, &[u32]),
    ) -> Result<(), Error> {
        self.table(keys, |table, session| {
            let picture = input::picture(session, self.stretch.window(), columns)?;
            if picture.is_in_window() {
                add(table, &picture, &self.rank);
            }
            Ok(())
        })
    }

    fn session(&self, table: &mut Table, session: &SessionEntry) -> Result<(), Error> {
        let report: Value = match observer_store::saved_report(session)
            .filter(|_| !observer_store::lacks_its_end(session))
        {
            Some(report) => report,
            None => {
                let summary = input::picture(session, Window::default(), None)?.summary;
                serde_json::from_str(&report::json(&summary, "query", Severity::Warning))
                    .map_err(io::Error::from)?
            }
        };
        let payload = &report["payload"];
        let [start_ns, end_ns] =
            ["start_ns", "end_ns"].map(|it| payload["session"][it].as_u64().unwrap_or(0));
        let (since_ns, until_ns) = self.stretch.window().bounds(start_ns);
        let has_rank =
            |rank: &u32| query::list(&payload["processes"]).any(|it| it["rank"] == *rank);
        if start_ns <= until_ns
            && end_ns >= since_ns
            && (self.rank.is_empty() || self.rank.iter().any(has_rank))
        {
            query::session(table, session, &report);
        }
        Ok(())
    }

    fn events(&self, kinds: &[String]) -> Result<(), Error> {
        let (sessions, mut left) = (self.inputs.all()?, self.limit.unwrap_or(usize::MAX));
        let mut rows = self.rows(BufWriter::new(io::stdout()), &events::KEYS)?;
        let (mut text, mut heading) = (BufWriter::new(io::stdout()), Some(events::heading()));
        let mut write = |row: Vec<Value>| match &mut rows {
            Some(rows) => rows.write(&row),
            None => heading
                .take()
                .into_iter()
                .chain([events::line(&row)])
                .try_for_each(|it| writeln!(text, "{it}")),
        };
        self.each_session(&sessions, |session| {
            let mut filter =
                events::Filter::new(&session.id, self.stretch.window(), &self.rank, kinds);
            let mut written = Ok(());
            let mut read = |progress: &std::sync::Arc<Progress>| {
                observer_store::read_with(session, progress, |record| {
                    if left == 0 || written.is_err() {
                        progress.cancel();
                    } else if let Some(row) = filter.row(&record) {
                        (written, left) = (write(row), left - 1);
                    }
                })
            };
            // A bar would tear the rows on the same terminal.
            let warnings = match io::stdout().is_terminal() {
                true => read(&Default::default()),
                false => input::with_bar(Some(session.bytes()), read),
            };
            warnings?.iter().for_each(|warning| say(&format!("warning: {warning}")));
            Ok(written?)
        })?;
        if rows.is_none() && heading.is_some() {
            say("no rows");
        }
        Ok(rows.map_or_else(|| text.flush(), Rows::finish)?)
    }
}
