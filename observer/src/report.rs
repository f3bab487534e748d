//! `report`: one self-contained page.

use std::path::PathBuf;

use observer_analysis::timeline::COLUMNS;
use observer_journal::layout::PAGE;
use observer_report::html;

use super::input::{Inputs, TimeRange};
use super::output::{refuse_users_file, write_file};
use super::{Error, say};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[command(flatten)]
    inputs: Inputs,
    /// The page to write [default: report.html]
    #[arg(long, value_name = "FILE.html")]
    out: Option<PathBuf>,
    #[command(flatten)]
    range: TimeRange,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let named = arguments.out.clone().filter(|path| !path.is_dir());
    let out =
        &named.clone().unwrap_or_else(|| arguments.out.clone().unwrap_or_default().join(PAGE));
    arguments.inputs.refuse_as_output(out)?;
    if named.is_none() {
        refuse_users_file(out, html::is_ours)?;
    }
    let (picture, chart) = arguments.inputs.chart(arguments.range, COLUMNS)?;
    write_file(out, |file| file.write_all(html::page(&picture, &chart).as_bytes()))?;
    say(&format!("wrote {}", out.display()));
    Ok(0)
}
