//! A file with one event on each line, such as a sink's segments.

use std::io::{self, BufRead, Read};

use super::non_finite;
use super::scanner::{MAX_EVENT_BYTES, MAX_SKIPPED_BYTES, RowScanner, cause, give_up, too_long};

pub(super) fn read(mut text: impl BufRead, scanner: &mut RowScanner) -> io::Result<()> {
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let length = text.by_ref().take(MAX_EVENT_BYTES).read_until(b'\n', &mut line)? as u64;
        if length == 0 {
            break;
        }
        if length == MAX_EVENT_BYTES && !line.ends_with(b"\n") {
            if text.by_ref().take(MAX_SKIPPED_BYTES).skip_until(b'\n')? as u64 == MAX_SKIPPED_BYTES
            {
                return Err(give_up(number, too_long()));
            }
            scanner.row(number, Err(too_long()))?;
            continue;
        }
        // UTF-8 is checked once here, so that serde need not check each string.
        let line =
            str::from_utf8(&line).map_or_else(|_| String::from_utf8_lossy(&line), Into::into);
        // Files that were joined have a byte order mark in the middle.
        let line = line.trim().trim_start_matches('\u{feff}');
        if number == 1 && line.starts_with('[') {
            return Err(io::Error::other("it holds a list, not an event to a line; name it .json"));
        } else if let Ok(row) = serde_json::from_str(line) {
            scanner.row(number, Ok(row))?;
        } else if !line.is_empty() {
            let line = non_finite::as_null(line.bytes().map(Ok)).collect::<io::Result<Vec<_>>>()?;
            scanner.row(number, serde_json::from_slice(&line).map_err(cause))?;
        }
    }
    Ok(())
}
