//! Parsers for the values of options. clap puts the option and the value before their messages.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use observer_analysis::TimeBound;
use observer_probe::ApiChoice;

const INTERVALS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(60));
const MAX_DURATION: Duration = Duration::from_hours(24 * 3650);
/// Less cannot hold a segment, a heartbeat and a report.
const MIN_SIZE: u64 = 64 << 10;
const MAX_TEXT_BYTES: usize = 1024;

/// A bare number is seconds.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    let duration = duration.ok_or("expected a time such as 500ms, 30s or 2h")?;
    let is_sensible = !duration.is_zero() && duration <= MAX_DURATION;
    if is_sensible { Ok(duration) } else { Err("expected more than 0 and at most 10 years".into()) }
}

/// Whoever types a bare 30 here means days, and as seconds it would empty the directory.
pub(super) fn age(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(_) => Err("it needs a unit, as in 30days or 12h".into()),
        Err(_) => duration(text),
    }
}

/// A time without a zone is UTC, as every time that we print is.
pub(super) fn moment(text: &str) -> Result<TimeBound, String> {
    let text = text.trim();
    let day = (text.len() == "2026-03-01".len()).then(|| format!("{text} 00:00:00"));
    let minute = format!("{}:00", text.trim_end_matches('Z'));
    let dates = [text, &minute].into_iter().chain(day.as_deref());
    let date = dates.filter_map(|date| humantime::parse_rfc3339_weak(date).ok()).next();
    let unix =
        date.and_then(|date| date.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok());
    // No session lasts for so many seconds, so this is a `timestamp_ns`.
    let unix = unix.or(text.parse().ok().filter(|&ns: &u64| ns > 1 << 56));
    let after = || match text {
        "0" | "0s" => Some(0),
        _ => duration(text).ok().map(|offset| offset.as_nanos() as u64),
    };
    (unix.map(TimeBound::Unix).or_else(|| after().map(TimeBound::After))).ok_or_else(|| {
        "expected a time into the session such as 90s, a UTC time such as 2026-03-01T14:00:00Z, or a timestamp_ns".into()
    })
}

pub(super) fn interval(text: &str) -> Result<Duration, String> {
    let interval =
        Some(duration(text)?).filter(|interval| (INTERVALS.0..=INTERVALS.1).contains(interval));
    interval.ok_or("expected 10ms to 60s".into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BudgetOption(pub Option<f64>);

pub(super) fn budget(text: &str) -> Result<BudgetOption, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(BudgetOption(None));
    }
    let percent =
        text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.01..=100.0).contains(percent));
    percent
        .map(|percent| BudgetOption(Some(percent / 100.0)))
        .ok_or("expected 0.01% to 100%, such as 1%, or off".into())
}

pub(super) fn size(text: &str) -> Result<u64, String> {
    let size: ByteSize =
        text.trim().parse().map_err(|_| "expected a size such as 500MB or 4GiB")?;
    Some(size.0).filter(|&bytes| bytes >= MIN_SIZE).ok_or("expected at least 64KiB".into())
}

/// No name is looked up: what it meant could change, and could be more than loopback.
pub(super) fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let address = match host.to_ascii_lowercase().as_str() {
        "" | "localhost" => port.parse().ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        _ => text.parse().ok(),
    };
    address.ok_or_else(|| {
        "expected a port up to 65535, alone or after an IP address: 9477, 0.0.0.0:9477 or [::1]:9477"
            .into()
    })
}

/// One of a list, in which people put spaces.
pub(super) fn whole(text: &str) -> Result<u32, String> {
    text.trim().parse().map_err(|_| "expected whole numbers, such as 1,4,8".into())
}

pub(super) fn name(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("it is blank".into()),
        name if name.len() > MAX_TEXT_BYTES => {
            Err(format!("it is longer than {MAX_TEXT_BYTES} bytes"))
        }
        name => Ok(name.into()),
    }
}

pub(super) fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text
        .split_once('=')
        .filter(|pair| !pair.0.trim().is_empty())
        .ok_or("expected KEY=VALUE")?;
    name(text).map(|_| (key.trim().into(), value.into()))
}

/// Each value of `--api` with its name and its help.
const API_CHOICES: [(ApiChoice, &str, &str); 3] = [
    (ApiChoice::Auto, "auto", "The driver, or the runtime in a process that has no driver"),
    (ApiChoice::Driver, "driver", "Only the driver"),
    (
        ApiChoice::Runtime,
        "runtime",
        "Only the runtime, also where it is linked into a program that was not stripped",
    ),
];

/// Parses `--api`, and lists its values in `--help`.
pub(super) fn api_option() -> impl TypedValueParser<Value = ApiChoice> {
    let values = API_CHOICES.map(|(_, name, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(values).try_map(|name| api(&name))
}

pub(super) fn api(text: &str) -> Result<ApiChoice, String> {
    let found = API_CHOICES.iter().find(|(_, name, _)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(choice, ..)| choice).ok_or_else(|| "expected auto, driver or runtime".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["90", "90s", "1m 30s", "1.5m", " 90000ms "] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1", "soon", "inf", "1e30"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_moment_is_into_the_session_or_in_utc() {
        let noon = Ok(TimeBound::Unix(1_772_366_400_000_000_000));
        for text in ["2026-03-01T12:00:00Z", "2026-03-01 12:00", "1772366400000000000"] {
            assert_eq!(moment(text), noon, "{text}");
        }
        assert_eq!(
            [moment("0"), moment("1.5")],
            [Ok(TimeBound::After(0)), Ok(TimeBound::After(1_500_000_000))]
        );
        assert!(moment("2026-03-01").is_ok() && moment("2026-03-01T12:00:00+02:00").is_err());
    }

    #[test]
    fn an_address_without_a_host_is_loopback() {
        for text in ["9477", ":9477", " localhost:9477\r\n", "LOCALHOST:9477", "127.0.0.1:9477"] {
            assert_eq!(address(text).unwrap().to_string(), "127.0.0.1:9477", "{text}");
        }
        for text in ["0.0.0.0:0", "[::]:9477", "[::1]:65535"] {
            assert_eq!(address(text).unwrap().to_string(), text);
        }
        for text in ["", ":", "65536", "-1", "::1", "localhost", "10.0.0.7", "node7:9477"] {
            assert!(address(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_budget_needs_its_percent_sign() {
        assert_eq!(budget("0.5 %"), Ok(BudgetOption(Some(0.005))));
        assert_eq!(budget("OFF"), Ok(BudgetOption(None)));
        for text in ["1", "0%", "101%", "nan%"] {
            assert!(budget(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn values_are_read_as_they_were_written(ms in 1..1u64 << 32, kib in 64..1u64 << 32, port: u16) {
            prop_assert_eq!(duration(&format!("{ms}ms")), Ok(Duration::from_millis(ms)));
            prop_assert_eq!(size(&format!("{kib}KiB")), Ok(kib << 10));
            prop_assert_eq!(address(&port.to_string()), Ok((Ipv4Addr::LOCALHOST, port).into()));
        }

        #[test]
        fn any_text_is_refused_or_within_its_bounds(text in "[0-9.e-]{0,22}(ms|s|y|%|KiB)?|.{0,12}") {
            if let Ok(time) = duration(&text) {
                prop_assert!(!time.is_zero() && time <= MAX_DURATION && moment(&text).is_ok());
            }
            if let Ok(BudgetOption(Some(share))) = budget(&text) {
                prop_assert!((0.0001..=1.0).contains(&share));
            }
            prop_assert!(size(&text).unwrap_or(MIN_SIZE) >= MIN_SIZE);
        }
    }
}
