//! Every signal over time, as CSV.

use std::io;
use std::io::Write;

use observer_analysis::timeline::{Chart, Track};
use serde_json::{Value, json};

use super::format::{ExportError, ExportFormat, ExportOutput};
use crate::table::RowWriter;

pub(super) const FORMAT: ExportFormat = ExportFormat {
    name: "csv",
    about: "Every signal over time",
    prepare: |input| {
        if input.chart.tracks.is_empty() {
            return Err(ExportError::NoData("the session has no samples for these panels".into()));
        }
        Ok(ExportOutput::file(|out| write(input.chart, &input.chart.tracks, out)))
    },
};

const KEYS: [&str; 9] =
    ["timestamp_ns", "seconds", "host", "rank", "gpu", "signal", "unit", "low", "high"];

/// One row for each step of each track. A step that was not measured has no values.
pub(super) fn write(chart: &Chart, tracks: &[Track], out: impl Write) -> io::Result<()> {
    let mut rows = RowWriter::csv(out, &KEYS)?;
    for track in tracks {
        let (signal, owner) = (track.signal, track.owner);
        let about = [
            json!(track.host),
            json!(owner.rank()),
            json!(owner.gpu()),
            json!(signal),
            json!(signal.panel().unit()),
        ];
        for (column, cell) in track.cells.iter().enumerate() {
            let at_ns = chart.time_ns(column);
            let range = [cell.known().map(|cell| cell.low), cell.known().map(|cell| cell.high)];
            let when = [at_ns.into(), rounded(chart.seconds(at_ns))];
            rows.write(
                &[&when[..], &about, &range.map(|bound| bound.map_or(Value::Null, rounded))]
                    .concat(),
            )?;
        }
    }
    rows.finish()
}

fn rounded(value: f64) -> Value {
    if value.fract() == 0.0 { (value as u64).into() } else { ((value * 1e3).round() / 1e3).into() }
}
