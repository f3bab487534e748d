//! What one line of the marker file says.

use observer_model::secrets::redact;
use serde_json::{Map, Value};

use super::lines::MAX_LINE_BYTES;
use super::losses::{LossCause, MarkerError};

/// The longest name of a phase or a figure. A name fills a cell of a table, and every record
/// repeats it.
const MAX_NAME_BYTES: usize = 128;
/// As Python's `json.dumps` writes them, which is not JSON.
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Marker {
    pub rank: Option<u32>,
    /// Unix time, by the wall clock.
    pub time_ns: Option<u64>,
    pub phase: Option<String>,
    pub begin: Option<String>,
    pub end: Option<String>,
    pub step: Option<u64>,
    pub tokens: Option<u64>,
    pub figures: Vec<(String, f64)>,
}

impl Marker {
    /// `None` for a blank line.
    pub fn parse(line: &[u8]) -> Result<Option<Self>, MarkerError> {
        if line.len() > MAX_LINE_BYTES {
            return Err(
                LossCause::OverLimit.error(format!("is longer than {MAX_LINE_BYTES} bytes"))
            );
        }
        let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| LossCause::Malformed.error("is not UTF-8 text"))?;
        let text = text.trim_start_matches('\u{feff}').trim();
        let named = |text: &str| Ok(Self { phase: Some(name(text)?), ..Self::default() });
        match text.as_bytes() {
            [] => return Ok(None),
            [b'{', ..] => Self::from_object(json(text)?),
            [b'"', .., b'"'] => named(&json::<String>(text)?),
            _ => named(text),
        }
        .map(Some)
    }

    pub fn has_progress(&self) -> bool {
        self.step.is_some() || self.tokens.is_some() || !self.figures.is_empty()
    }

    fn from_object(object: Map<String, Value>) -> Result<Self, MarkerError> {
        let mut marker = Self::default();
        for (key, value) in object.into_iter().filter(|(_, value)| !value.is_null()) {
            let wrong =
                |wanted| LossCause::Malformed.error(format!("needs {wanted} for \"{key}\""));
            let text = || name(value.as_str().ok_or_else(|| wrong("a string"))?).map(Some);
            let whole = || count(&value).ok_or_else(|| wrong("a whole number from 0 up"));
            match key.as_str() {
                "phase" => marker.phase = text()?,
                "begin" => marker.begin = text()?,
                "end" => marker.end = text()?,
                "step" => marker.step = Some(whole()?),
                "tokens" => marker.tokens = Some(whole()?),
                "time_ns" => marker.time_ns = Some(whole()?),
                "rank" => marker.rank = Some(whole()?.try_into().map_err(|_| wrong("32 bits"))?),
                _ => {
                    if let Some(figure) = figure(&value) {
                        marker.figures.push((name(&key)?, figure));
                    }
                }
            }
        }
        let names = [&marker.phase, &marker.begin, &marker.end];
        match marker.has_progress() || names.iter().any(|name| name.is_some()) {
            true => Ok(marker),
            false => {
                Err(LossCause::Malformed.error("has no phase, begin, end, step, tokens or figure"))
            }
        }
    }
}

/// Checks a name, and returns it without its secrets, which do not count towards its length.
pub(super) fn name(text: &str) -> Result<String, MarkerError> {
    match &*redact(&[text.trim().into()]) {
        "" => Err(LossCause::Malformed.error("has a blank name")),
        name if name.len() > MAX_NAME_BYTES => {
            Err(LossCause::OverLimit
                .error(format!("has a name longer than {MAX_NAME_BYTES} bytes")))
        }
        name if name.contains(|character: char| character.is_control() && character != '\t') => {
            Err(LossCause::Malformed.error("has a control character in a name"))
        }
        name => Ok(name.into()),
    }
}

/// A rank is often passed on from the environment as a string, and a count computed as a float.
fn count(value: &Value) -> Option<u64> {
    let float = || value.as_f64().filter(|number| (0.0..u64::MAX as f64).contains(number));
    let whole_float = || float().filter(|number| number.fract() == 0.0).map(|number| number as u64);
    value.as_u64().or_else(whole_float).or_else(|| value.as_str()?.trim().parse().ok())
}

/// A figure is often formatted before it is written.
fn figure(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn json<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, MarkerError> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&quote_not_finite(text))).map_err(
        |error| {
            LossCause::Malformed.error(format!("is not JSON: {error}").replace(" line 1 ", " "))
        },
    )
}

fn quote_not_finite(text: &str) -> String {
    let (mut quoted, mut rest, mut in_string) = (String::new(), text.chars(), false);
    loop {
        let before = rest.as_str();
        if !in_string && let Some(word) = NOT_FINITE.iter().find(|&word| before.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = before[word.len()..].chars();
            continue;
        }
        let Some(next) = rest.next() else { return quoted };
        quoted.push(next);
        in_string ^= next == '"';
        if next == '\\' {
            quoted.extend(rest.next());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(line: &str) -> Marker {
        Marker::parse(line.as_bytes()).unwrap().unwrap()
    }

    #[test]
    fn a_name_is_read_however_it_was_saved() {
        for line in
            ["warm up", "\u{feff}warm up", " warm up\t", r#""warm up""#, r#"{"phase":"warm up"}"#]
        {
            assert_eq!(parse(line), Marker { phase: Some("warm up".into()), ..Marker::default() });
        }
        assert_eq!(Marker::parse("\u{feff} ".as_bytes()).unwrap(), None);
    }

    #[test]
    fn a_name_loses_its_secrets() {
        let url = format!("https://host/shard-1.tar?X-Amz-Signature={}", "5e".repeat(64));
        let marker = parse(&format!(r#"{{"begin": "get {url}", "bytes of {url}": 1}}"#));
        let shown = "https://host/shard-1.tar?X-Amz-Signature=[redacted]";
        assert_eq!(marker.begin, Some(format!("get {shown}")));
        assert_eq!(marker.figures[0].0, format!("bytes of {shown}"));
    }

    #[test]
    fn a_step_is_read_as_python_writes_it() {
        let marker = parse(
            r#"{"step": 3.0, "rank": "2", "tokens": null, "a \" NaN": 1e-3, "loss": NaN, "low": -Infinity, "lr": "0.5", "note": "x"}"#,
        );
        assert_eq!((marker.step, marker.rank, marker.tokens), (Some(3), Some(2), None));
        assert_eq!(
            format!("{:?}", marker.figures),
            r#"[("a \" NaN", 0.001), ("loss", NaN), ("low", -inf), ("lr", 0.5)]"#
        );
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        let (long_name, long_line) = ([b'n'; MAX_NAME_BYTES + 1], [b' '; MAX_LINE_BYTES + 1]);
        let cases: [(&[u8], &str); 11] = [
            (b"{'step': 1}", "is not JSON: key must be a string at column 2"),
            (br#"{"step": 1}{"step": 2}"#, "trailing characters"),
            (br#"{"step": -1}"#, "a whole number from 0 up for \"step\""),
            (br#"{"step": NaN}"#, "a whole number from 0 up for \"step\""),
            (br#"{"end": true}"#, "a string for \"end\""),
            (br#"{"name": "load"}"#, "has no phase"),
            (b"caf\xe9", "not UTF-8"),
            (b"\0l\0o\0", "not UTF-8"),
            (b"\x1b[2J", "control character"),
            (&long_name, "name longer than 128 bytes"),
            (&long_line, "longer than 4096 bytes"),
        ];
        for (line, words) in cases {
            let problem = Marker::parse(line).unwrap_err();
            assert!(problem.what.contains(words), "{problem:?}");
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn a_marker_is_read_as_it_was_written(name in "[a-f]{1,8}", step: u64, rank: u32) {
            let line = serde_json::json!({ "begin": name, "step": step, "rank": rank });
            let (begin, step, rank) = (Some(name), Some(step), Some(rank));
            let expected = Marker { begin, step, rank, ..Marker::default() };
            prop_assert_eq!(parse(&line.to_string()), expected);
        }

        #[test]
        fn any_line_is_refused_or_gives_a_name_that_is_fit_to_show(line in "(?s).{0,200}") {
            if let Ok(Some(Marker { phase: Some(name), .. })) = Marker::parse(line.as_bytes()) {
                prop_assert!((1..=MAX_NAME_BYTES).contains(&name.len()));
                prop_assert!(!name.contains(['\n', '\x1b']));
            }
        }
    }
}
