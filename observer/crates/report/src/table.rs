//! Rows of named values, for a person, as JSON or as CSV. A key's ending gives its unit.

use std::io::{
    Write, {self},
};
use std::time::{Duration, UNIX_EPOCH};

use observer_model::text::printable;
use observer_model::units::{bytes, duration, number, percent};
use serde::{Serialize, Serializer};
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::report::ascii;
use super::shorten::shortened;

/// Of a cell that is not the last of its row.
const CELL_COLUMNS: usize = 60;

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub keys: Vec<&'static str>,
    pub rows: Vec<Vec<Value>>,
}

/// A table in words. Columns that hold nothing are left out.
pub struct TextTable {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

pub struct Column {
    pub title: String,
    pub is_figure: bool,
    pub width: usize,
}

impl Table {
    pub fn new(keys: &[&'static str]) -> Self {
        Self { keys: keys.into(), rows: Vec::new() }
    }

    /// Takes a JSON array.
    pub fn push(&mut self, row: Value) {
        let Value::Array(row) = row else { return };
        debug_assert_eq!(row.len(), self.keys.len());
        self.rows.push(row);
    }

    /// Only these columns, in this order.
    pub fn only(&self, keys: &[&'static str]) -> Self {
        let places: Vec<_> = keys
            .iter()
            .filter_map(|key| self.keys.iter().position(|own_key| own_key == key))
            .collect();
        let rows = self.rows.iter().map(|row| places.iter().map(|&at| row[at].clone()).collect());
        Self { keys: places.iter().map(|&at| self.keys[at]).collect(), rows: rows.collect() }
    }

    pub fn worded(&self) -> TextTable {
        let says = |value: &Value| !matches!(value, Value::Null | Value::Bool(false));
        let shown: Vec<_> =
            (0..self.keys.len()).filter(|&at| self.rows.iter().any(|row| says(&row[at]))).collect();
        let cell = |row: &[Value], at: usize| match in_words(self.keys[at], &row[at]) {
            text if Some(&at) == shown.last() => text,
            text => shortened(&text, CELL_COLUMNS),
        };
        let rows: Vec<Vec<_>> =
            self.rows.iter().map(|row| shown.iter().map(|&at| cell(row, at)).collect()).collect();
        let columns = shown.iter().enumerate().map(|(place, &at)| {
            let title = title(self.keys[at]);
            let width = rows.iter().map(|row| row[place].width()).fold(title.width(), usize::max);
            Column { title, is_figure: self.rows.iter().any(|row| row[at].is_number()), width }
        });
        TextTable { columns: columns.collect(), rows }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let TextTable { columns, rows } = self.worded();
        let titles = columns.iter().map(|column| column.title.to_uppercase()).collect();
        for row in [titles].iter().chain(&rows).filter(|_| !rows.is_empty()) {
            let cells = row.iter().zip(&columns).map(|(text, column)| {
                let padding = " ".repeat(column.width.saturating_sub(text.width()));
                if column.is_figure { padding + text } else { format!("{text}{padding}") }
            });
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

fn title(key: &str) -> String {
    let stem = ["_bytes", "_ns", "_id"].iter().find_map(|suffix| key.strip_suffix(suffix));
    stem.unwrap_or(key).replace('_', " ").replace("gpu", "GPU").replace("cpu", "CPU")
}

pub fn in_words(key: &str, value: &Value) -> String {
    let is_moment = ["timestamp_ns", "start_ns", "end_ns", "since_ns", "entered_ns"].contains(&key);
    let is_id = ["pid", "tid", "rank", "gpu", "id", "parent", "code", "step"].contains(&key);
    match (value, value.as_u64()) {
        (Value::Null, _) => "-".into(),
        (Value::Bool(is_so), _) => if *is_so { "yes" } else { "no" }.into(),
        (Value::String(id), _) if key == "session_id" && id.len() == 36 => {
            printable(&id.chars().take(8).collect::<String>())
        }
        (Value::String(text), _) => printable(text),
        (Value::Number(share), _) if key.ends_with("_share") => {
            percent(share.as_f64().unwrap_or(0.0))
        }
        (_, Some(ns)) if is_moment => utc(ns),
        (_, Some(ns)) if key.ends_with("_ns") => duration(ns),
        (_, Some(n)) if key.ends_with("bytes") => bytes(n),
        (_, Some(n)) if key == "address" => format!("{n:#x}"),
        (_, Some(n)) if !is_id => number(n),
        _ => printable(&value.to_string()),
    }
}

pub fn utc(at_ns: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(at_ns)).to_string()
}

/// Writes rows for programs as they come, so that any number takes no memory.
pub enum RowWriter<W: Write> {
    Json { out: W, keys: Vec<&'static str>, has_begun: bool },
    Csv(Box<csv::Writer<W>>),
}

impl<W: Write> RowWriter<W> {
    pub fn json(out: W, keys: &[&'static str]) -> Self {
        Self::Json { out, keys: keys.into(), has_begun: false }
    }

    pub fn csv(out: W, keys: &[&str]) -> io::Result<Self> {
        let mut writer = csv::Writer::from_writer(out);
        writer.write_record(keys).map_err(io_cause)?;
        Ok(Self::Csv(writer.into()))
    }

    pub fn write(&mut self, row: &[Value]) -> io::Result<()> {
        match self {
            Self::Json { out, keys, has_begun } => {
                let lead = if std::mem::replace(has_begun, true) { ",\n" } else { "[\n" };
                write!(out, "{lead}{}", ascii(&serde_json::to_string(&JsonRow(keys, row))?))
            }
            Self::Csv(writer) => writer.write_record(row.iter().map(csv_cell)).map_err(io_cause),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        match self {
            Self::Json { mut out, has_begun, .. } => {
                writeln!(out, "{}]", if has_begun { "\n" } else { "[" })?;
                out.flush()
            }
            Self::Csv(mut writer) => writer.flush(),
        }
    }
}

/// So that a closed pipe is still known as one.
fn io_cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        other => io::Error::other(format!("{other:?}")),
    }
}

struct JsonRow<'a>(&'a [&'static str], &'a [Value]);

impl Serialize for JsonRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

fn csv_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run it as a formula.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", printable(text))
        }
        Value::String(text) => printable(text),
        other => ascii(&other.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn table() -> Table {
        let mut table = Table::new(&["name", "pid", "peak_bytes", "rank", "duration_ns"]);
        table.push(json!(["=cmd|' /C calc'!A0", 41_000, 3_u64 << 29, null, 2_500_000]));
        table.push(json!(["学習\u{1b}[2J", 7, null, null, 0]));
        table
    }

    #[test]
    fn a_person_gets_units_and_no_empty_column() {
        let mut text = Vec::new();
        table().write_text(&mut text).unwrap();
        let expected = "NAME                  PID     PEAK  DURATION\n\
                        =cmd|' /C calc'!A0  41000  1.5 GiB    2.5 ms\n\
                        学習\\u{1b}[2J           7        -       0 s\n";
        assert_eq!(String::from_utf8(text).unwrap(), expected);
    }

    #[test]
    fn a_name_is_no_formula_in_csv_and_is_whole_in_json() {
        let (table, mut csv, mut json) = (table(), Vec::new(), Vec::new());
        for mut rows in [
            RowWriter::csv(&mut csv, &table.keys).unwrap(),
            RowWriter::json(&mut json, &table.keys),
        ] {
            for row in &table.rows {
                rows.write(row).unwrap();
            }
            rows.finish().unwrap();
        }
        let csv = String::from_utf8(csv).unwrap();
        assert_eq!(csv.lines().nth(1), Some("'=cmd|' /C calc'!A0,41000,1610612736,,2500000"));
        assert!(json.is_ascii() && !csv.contains('\u{1b}'));
        assert_eq!(serde_json::from_slice::<Value>(&json).unwrap()[1]["name"], table.rows[1][0]);
    }
}
