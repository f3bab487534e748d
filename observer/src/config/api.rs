//! The values of `--api`, and of the file's `api` key.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use observer_probe::ApiChoice;

/// Each choice with its name and its help.
const CHOICES: [(ApiChoice, &str, &str); 3] = [
    (ApiChoice::Auto, "auto", "The driver, or the runtime in a process that has no driver"),
    (ApiChoice::Driver, "driver", "Only the driver"),
    (
        ApiChoice::Runtime,
        "runtime",
        "Only the runtime, also where it is linked into a program that was not stripped",
    ),
];

/// Parses the option, and lists its values in `--help`.
pub(crate) fn option_parser() -> impl TypedValueParser<Value = ApiChoice> {
    let values = CHOICES.map(|(_, name, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(values).try_map(|name| parse(&name))
}

pub(super) fn parse(text: &str) -> Result<ApiChoice, String> {
    let found = CHOICES.iter().find(|(_, name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(choice, ..)| choice).ok_or_else(|| "expected auto, driver or runtime".into())
}
