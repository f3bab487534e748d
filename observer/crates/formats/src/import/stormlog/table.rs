//! A CSV export, as Stormlog writes it or a spreadsheet saves it again.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde_json::{Map, Number, Value};

use super::event::EventRow;
use super::scanner::{MAX_EVENT_BYTES, RowScanner, cause, give_up, too_long};

/// A title may stand above the header.
const MAX_LINES_BEFORE_HEADER: u64 = 20;
const DELIMITERS: [u8; 4] = *b",;\t|";
const TEXT_COLUMNS: [&str; 11] = [
    "event_type",
    "type",
    "context",
    "message",
    "session_id",
    "host",
    "job_id",
    "collector",
    "backend",
    "device",
    "metadata_oom_reason",
];
/// A spreadsheet shows a long number with about six digits, and saves what it shows.
const LEAST_DIGITS: usize = 12;

pub(super) fn read(mut text: impl BufRead, scanner: &mut RowScanner) -> io::Result<()> {
    let (mut number, delimiter, columns) = header(&mut text)?;
    let mut ahead = VecDeque::new();
    loop {
        let (record, lines, is_open) =
            next_record(&mut text, &mut ahead).map_err(|cause| give_up(number + 1, cause))?;
        if lines == 0 {
            return Ok(());
        }
        let (cells, mut taken) = (cells(&record, delimiter), lines);
        if cells.iter().any(|cell| !cell.is_empty()) && names(&cells) != columns {
            let is_cut = is_open || cells.len() < columns.len() && !record.ends_with(b"\n");
            let keys = if is_cut { Err("it is cut short".into()) } else { keys(&columns, cells) };
            let row = keys.as_ref().map_err(Clone::clone);
            let row = row.and_then(|keys| EventRow::deserialize(keys).map_err(cause));
            // A line that was cut inside a quote has swallowed good ones.
            taken = if row.is_ok() { lines } else { 1 };
            scanner.row(number + 1, row)?;
        }
        ahead.drain(..taken);
        number += taken as u64;
    }
}

/// A quoted cell may have line breaks. Gives the record, how many of the lines `ahead` it is made
/// of, and whether a quote is still open.
fn next_record(
    text: &mut impl BufRead,
    ahead: &mut VecDeque<Vec<u8>>,
) -> io::Result<(Vec<u8>, usize, bool)> {
    let (mut record, mut lines, mut is_open) = (Vec::new(), 0, false);
    while lines == 0 || is_open && (record.len() as u64) < MAX_EVENT_BYTES {
        if lines == ahead.len() {
            let mut line = Vec::new();
            match text.take(MAX_EVENT_BYTES).read_until(b'\n', &mut line)? as u64 {
                0 => break,
                MAX_EVENT_BYTES => return Err(io::Error::other(too_long())),
                _ => ahead.push_back(line),
            }
        }
        is_open ^= ahead[lines].iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
        record.extend(&ahead[lines]);
        lines += 1;
    }
    Ok((record, lines, is_open))
}

/// Finds the header, and returns its line number, its delimiter and its column names.
fn header(text: &mut impl BufRead) -> io::Result<(u64, u8, Vec<String>)> {
    for number in 1..=MAX_LINES_BEFORE_HEADER {
        let mut line = Vec::new();
        text.by_ref().take(MAX_EVENT_BYTES).read_until(b'\n', &mut line)?;
        if line.trim_ascii_end().contains(&b'\r') {
            return Err(io::Error::other("its lines end in a bare CR; save it as CSV UTF-8"));
        }
        for delimiter in DELIMITERS {
            let names = names(&cells(&line, delimiter));
            if names.len() > 1
                && names.iter().any(|name| name == "timestamp_ns" || name == "timestamp")
            {
                return Ok((number, delimiter, names));
            }
        }
    }
    Err(io::Error::other("it has no header with a timestamp_ns or timestamp column"))
}

fn names(cells: &[String]) -> Vec<String> {
    cells.iter().map(|cell| cell.to_lowercase().replace([' ', '-'], "_")).collect()
}

fn cells(record: &[u8], delimiter: u8) -> Vec<String> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader = builder.has_headers(false).delimiter(delimiter).from_reader(record);
    let cells = reader.byte_records().next().and_then(Result::ok).unwrap_or_default();
    cells.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect()
}

fn keys(columns: &[String], cells: Vec<String>) -> Result<Value, String> {
    if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
        return Err(format!("it has {} cells under {} columns", cells.len(), columns.len()));
    }
    let mut keys = Map::new();
    for (name, cell) in columns.iter().zip(cells).filter(|named_cell| !named_cell.1.is_empty()) {
        let value = match name.as_str() {
            "metadata" => metadata(&cell)?,
            name if TEXT_COLUMNS.contains(&name) => cell.into(),
            name => number(name, cell)?,
        };
        keys.insert(name.clone(), value);
    }
    Ok(keys.into())
}

/// Python can print anything in this cell. Text that cannot be parsed is an error only if the cell
/// describes a phase or an OOM.
fn metadata(cell: &str) -> Result<Value, String> {
    match serde_json::from_str(cell).or_else(|_| serde_json::from_str(&python_as_json(cell))) {
        Err(error) if cell.contains("phase_scope") || cell.contains("oom_reason") => {
            Err(format!("its metadata cannot be read: {}", cause(error)))
        }
        read => Ok(read.unwrap_or_default()),
    }
}

/// A cell that is not a number stays text, which is an error only in a column that we read.
fn number(column: &str, cell: String) -> Result<Value, String> {
    if let Ok(whole) =
        cell.strip_suffix(".0").or(cell.strip_suffix(",0")).unwrap_or(&cell).parse::<i64>()
    {
        return Ok(whole.into());
    }
    if let Some((digits, _)) = cell.to_lowercase().split_once("e+")
        && digits.len() < LEAST_DIGITS
        && (column.starts_with("timestamp") || column.ends_with("_bytes"))
    {
        return Err(format!("a spreadsheet has rounded its {column} to {cell}; use the original"));
    }
    Ok(match cell.parse::<f64>() {
        Ok(number) => Number::from_f64(number).map_or(Value::Null, Value::Number),
        Err(_) => cell.into(),
    })
}

/// Stormlog puts a dictionary in a cell as Python prints it.
fn python_as_json(python: &str) -> String {
    let (mut json, mut rest) = (String::new(), python);
    while let Some(at) = rest.find(['\'', '"']) {
        json += &constants(&rest[..at]);
        let mut chars = rest[at..].chars();
        let quote = chars.next();
        json.push('"');
        while let Some(c) = chars.next().filter(|&character| Some(character) != quote) {
            match (c, if c == '\\' { chars.next() } else { None }) {
                ('"', _) => json += "\\\"",
                (_, Some('\'')) => json.push('\''),
                (_, Some('x')) => json += "\\u00",
                (_, Some('U')) => json += "\\\\U",
                (_, escaped) => json.extend([c].into_iter().chain(escaped)),
            }
        }
        json.push('"');
        rest = chars.as_str();
    }
    json + &constants(rest)
}

fn constants(python: &str) -> String {
    let nulls = ["None", "nan", "-inf", "inf"].map(|word| (word, "null"));
    [("True", "true"), ("False", "false"), ("(", "["), (")", "]")]
        .iter()
        .chain(&nulls)
        .fold(python.into(), |text, (from, to)| text.replace(from, to))
}
