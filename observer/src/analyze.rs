//! `analyze`: a recorded session's summary.

use observer_analysis::{Severity, TimeWindow};
use observer_report::{report, text};

use super::input::{Inputs, variant};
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
    #[arg(long, value_name = "SEVERITY", default_value = "warning", value_parser = variant::<Severity>())]
    fail_on: Severity,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8, Error> {
    let summary = arguments.inputs.job(TimeWindow::default(), None)?.summary;
    print(&if arguments.json {
        report::json(&summary, "analyze", arguments.fail_on)
    } else {
        text::summary(&summary)
    })?;
    Ok(summary.exit_code(arguments.fail_on))
}

#[cfg(test)]
mod tests {
    use observer_analysis::Analysis;
    use observer_analysis::fixture::training_job;
    use observer_journal::testing::replay_text;
    use observer_model::testing::edgy;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use serde_json::{Value, json};

    use super::*;

    fn numbers(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
            Value::Object(keys) => keys.values_mut().flat_map(numbers).collect(),
            Value::Number(_) => vec![value],
            _ => Vec::new(),
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn any_numbers_in_any_order_give_a_summary(
            changes in prop::collection::vec((any::<Index>(), edgy()), 1..60),
            moves in prop::collection::vec(any::<(Index, Index)>(), 0..4),
        ) {
            let mut records: Vec<_> = training_job().records.iter().map(|record| json!(record)).collect();
            for (from, to) in moves {
                records.insert(to.index(records.len()), from.get(&records).clone());
            }
            let mut places: Vec<_> = records.iter_mut().flat_map(numbers).collect();
            for (place, value) in changes {
                **place.get_mut(&mut places) = value.into();
            }

            let lines: String = records.iter().map(|record| format!("{record}\n")).collect();
            let mut analysis = Analysis::default();
            for record in replay_text(&lines).unwrap().0 {
                analysis.push(&record);
            }
            let summary = analysis.summary("completed");
            prop_assert!(text::summary(&summary).starts_with("Session "));
            let json = report::json(&summary, "analyze", Severity::Warning);
            prop_assert!(serde_json::from_str::<Value>(&json).is_ok());
        }
    }
}
