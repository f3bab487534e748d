//! The figure as SVG, in points.

use std::fmt::Write;

use maud::{Markup, html};
use observer_analysis::timeline::{Chart, Panel, Track, TrackCell};
use observer_model::text::printable;

use super::axis::FigureAxis;
use super::{FONT, FigureData};

/// Okabe and Ito's colours. The dashes tell the lines apart in grey too.
const LINES: [(&str, &str); 5] = [
    ("#0072B2", "none"),
    ("#E69F00", "4 1.5"),
    ("#009E73", "1.2 1.2"),
    ("#CC79A7", "5 1.5 1 1.5"),
    ("#000000", "2.5 2.5"),
];
const OOM: &str = "#D55E00";
const FONT_SIZE: f64 = 7.0;
/// The width of a letter: a generous mean for the font.
const LETTER: f64 = 0.58 * FONT_SIZE;
const LINE_HEIGHT: f64 = 10.0;
const LEFT: f64 = 36.0;
const RIGHT: f64 = 8.0;
const BOTTOM: f64 = 24.0;
/// The height of the first panel, and that of the others.
const HEIGHTS: (f64, f64) = (100.0, 64.0);

struct PlotArea<'a> {
    chart: &'a Chart,
    time: &'a FigureAxis,
    right: f64,
    top: f64,
    bottom: f64,
}

impl PlotArea<'_> {
    fn x(&self, at_ns: u64) -> f64 {
        self.x_of(self.chart.seconds(at_ns))
    }

    fn x_of(&self, seconds: f64) -> f64 {
        hundredths(LEFT + (self.right - LEFT) * self.time.share(seconds))
    }

    fn y(&self, axis: &FigureAxis, value: f64) -> f64 {
        hundredths(self.bottom - (self.bottom - self.top) * axis.share(value))
    }

    fn strip(&self, start_ns: u64, end_ns: u64, fill: &str) -> Markup {
        let (left, right) = (self.x(start_ns), self.x(end_ns));
        html! { rect x=(left) y=(self.top) width=(hundredths(right - left).max(0.1)) height=(self.bottom - self.top) fill=(fill) {} }
    }
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

pub(super) fn svg(figure: &FigureData, width: f64) -> String {
    let chart = &figure.chart;
    let time = &FigureAxis::of_seconds(
        chart.seconds(chart.start_ns),
        chart.seconds(chart.end_ns),
        width / 40.0,
    );
    let mut area = PlotArea { chart, time, right: width - RIGHT, top: 0.0, bottom: 0.0 };
    let mut parts = Vec::new();
    for (number, (panel, tracks)) in figure.panels.iter().enumerate() {
        let (legend, below) = legend(tracks, area.bottom + 2.0, area.right);
        area.top = below + 4.0;
        area.bottom = area.top + if number == 0 { HEIGHTS.0 } else { HEIGHTS.1 };
        parts.extend([
            legend,
            background(&area, *panel, number == 0),
            plot(&area, *panel, tracks),
            ooms(figure, &area, number == 0),
        ]);
    }
    let height = area.bottom + BOTTOM;
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width={ (width) "pt" } height={ (height) "pt" }
            viewBox={ "0 0 " (width) " " (height) } font-family={ (FONT) ", sans-serif" } font-size=(FONT_SIZE) {
            defs {
                pattern #gap width="3" height="3" patternUnits="userSpaceOnUse" patternTransform="rotate(45)" {
                    path d="M1.5 0v3" stroke="#999" stroke-width="0.4" {}
                }
            }
            rect width=(width) height=(height) fill="#fff" {}
            @for part in parts { (part) }
            @for (seconds, label) in &time.ticks {
                text x=(area.x_of(*seconds)) y=(area.bottom + LINE_HEIGHT) text-anchor="middle" { (label) }
            }
            text x=((LEFT + area.right) / 2.0) y=(height - 4.0) text-anchor="middle" { "Time (" (time.unit) ")" }
        }
    };
    svg.into_string() + "\n"
}

/// Returns the legend and its lower edge. A panel with one line has no legend.
fn legend(tracks: &[Track], top: f64, right: f64) -> (Markup, f64) {
    if tracks.len() < 2 {
        return (html! {}, top);
    }
    let (mut x, mut y, mut entries) = (LEFT, top + LINE_HEIGHT, Vec::new());
    for (track, (colour, dash)) in tracks.iter().zip(LINES) {
        let label = track.signal.label();
        let width = (22.0 + LETTER * label.len() as f64).round();
        if x + width > right + RIGHT {
            (x, y) = (LEFT, y + LINE_HEIGHT);
        }
        entries.push(html! {
            path d={ "M" (x) " " (y - 4.5) "h13" } stroke=(colour) stroke-dasharray=(dash) {}
            text x=(x + 16.0) y=(y - 2.0) { (label) }
        });
        x += width;
    }
    (html! { @for entry in entries { (entry) } }, y)
}

fn background(area: &PlotArea, panel: Panel, is_first: bool) -> Markup {
    let chart = area.chart;
    let lead = chart.bands.iter().filter_map(|band| band.rank).min();
    let bands = chart
        .bands
        .iter()
        .filter(|band| !band.is_nested && (band.rank.is_none() || band.rank == lead));
    let hides = |gap: &str| {
        chart
            .tracks
            .iter()
            .any(|track| track.signal.panel() == panel && track.signal.is_hidden_by(gap))
    };
    html! {
        @for (number, band) in bands.enumerate() {
            @if number % 2 == 1 { (area.strip(band.start_ns, band.end_ns, "#efefef")) }
            // XML has no way to write these two.
            @let name = printable(&band.name).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
            @let room = area.x(band.end_ns) - area.x(band.start_ns);
            @if is_first && LETTER * (name.chars().count() + 1) as f64 <= room {
                text x=(area.x(band.start_ns) + 2.0) y=(area.bottom - 3.0) fill="#555" { (name) }
            }
        }
        @for gap in chart.gaps.iter().filter(|gap| hides(&gap.signal)) { (area.strip(gap.start_ns, gap.end_ns, "url(#gap)")) }
    }
}

fn plot(area: &PlotArea, panel: Panel, tracks: &[Track]) -> Markup {
    let peak = tracks.iter().filter_map(Track::peak).fold(0.0, |top, peak| peak.1.max(top));
    let limit = tracks
        .iter()
        .find_map(|track| track.limit)
        .map(|limit| limit as f64)
        .filter(|&limit| peak > limit / 2.0);
    let axis = &FigureAxis::of_values(panel.unit(), peak.max(limit.unwrap_or(0.0)));
    let middle = (area.top + area.bottom) / 2.0;
    html! {
        @for (value, label) in &axis.ticks {
            @let y = area.y(axis, *value);
            path d={ "M" (LEFT) " " (y) "H" (area.right) } stroke="#ddd" stroke-width="0.3" {}
            text x=(LEFT - 3.0) y=(hundredths(y + 2.5)) text-anchor="end" { (label) }
        }
        @if let Some(y) = limit.map(|limit| area.y(axis, limit)) {
            path d={ "M" (LEFT) " " (y) "H" (area.right) } stroke="#555" stroke-width="0.4" {}
            text x=(LEFT + 2.0) y=(hundredths(y + 7.5)) fill="#555" { "capacity" }
        }
        @for (track, (colour, dash)) in tracks.iter().zip(LINES) {
            @let (line, shade) = outline(area, axis, &track.cells);
            path d=(shade) fill=(colour) fill-opacity="0.15" {}
            path d=(line) fill="none" stroke=(colour) stroke-dasharray=(dash) stroke-width="0.9" stroke-linejoin="round" {}
        }
        path d={ "M" (LEFT) " " (area.top) "V" (area.bottom) "H" (area.right) } fill="none" stroke="#000" stroke-width="0.5" {}
        @for (seconds, _) in &area.time.ticks {
            path d={ "M" (area.x_of(*seconds)) " " (area.bottom) "v2" } stroke="#000" stroke-width="0.5" {}
        }
        text transform={ "translate(8 " (middle) ") rotate(-90)" } text-anchor="middle" { (panel.title()) " (" (axis.unit) ")" }
    }
}

/// The highs as a line, and the range below it. Both break at a gap.
fn outline(area: &PlotArea, axis: &FigureAxis, cells: &[TrackCell]) -> (String, String) {
    let (mut line, mut shade) = (String::new(), String::new());
    let numbered: Vec<_> = cells.iter().enumerate().collect();
    for run in numbered.split(|column| column.1.known().is_none()).filter(|run| !run.is_empty()) {
        let x = |column| area.x(area.chart.time_ns(column));
        let mut top = format!("M{} {}", x(run[0].0), area.y(axis, run[0].1.high));
        for same in run.chunk_by(|a, b| a.1.high == b.1.high) {
            let _ =
                write!(top, "V{}H{}", area.y(axis, same[0].1.high), x(same[same.len() - 1].0 + 1));
        }
        line += &top;
        shade += &top;
        for same in run.chunk_by(|a, b| a.1.low == b.1.low).rev() {
            let _ = write!(shade, "V{}H{}", area.y(axis, same[0].1.low), x(same[0].0));
        }
        shade.push('z');
    }
    (line, shade)
}

fn ooms(figure: &FigureData, area: &PlotArea, is_first: bool) -> Markup {
    let shown = figure.summary.ooms().filter(|oom| oom.0 >= area.chart.start_ns);
    html! {
        @for (number, x) in shown.map(|oom| area.x(oom.0)).enumerate() {
            path d={ "M" (x) " " (area.top) "V" (area.bottom) } stroke=(OOM) stroke-width="0.8" {}
            @if is_first && number == 0 {
                @let (x, anchor) = if x > LEFT + 24.0 { (x - 2.0, "end") } else { (x + 2.0, "start") };
                text x=(hundredths(x)) y=(area.top + 4.0) text-anchor=(anchor) fill=(OOM) { "OOM" }
            }
        }
    }
}
