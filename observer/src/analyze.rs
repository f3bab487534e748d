//! `analyze`: a recorded session's summary.

use observer_analysis::{Severity, Window};
use observer_report::{report, text};

use super::input::Inputs;
use super::{Error, print};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[command(flatten)]
    inputs: Inputs,
    /// Print a Stormlog report.json
    #[arg(long)]
    json: bool,
    /// Exit with 3 if a finding is at least this severe
    #[arg(long, value_name = "SEVERITY", value_enum, default_value = "warning")]
    fail_on: Severity,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let summary = arguments.inputs.job(Window::default(), None)?.summary;
    print(&if arguments.json {
        report::json(&summary, "analyze", arguments.fail_on)
    } else {
        text::summary(&summary)
    })?;
    Ok(summary.exit_code(arguments.fail_on))
}
