//! The job's steps: their figures, their parts and their trend.

use maud::{Markup, html};
use observer_analysis::Summary;
use observer_analysis::summary::TrendPoint;
use observer_model::units::{duration, milliseconds, percent};

use crate::text::steps::{counts, parts, times};

/// Of the trend's drawing, which is stretched to the page.
const SIZE: (f64, f64) = (600.0, 60.0);

pub(super) fn section(summary: &Summary) -> Markup {
    html! {
        @if let Some(steps) = &summary.steps {
            section #steps {
                h2 { "Steps" }
                p.facts { @for fact in counts(steps).iter().chain(&times(steps)).flatten() { span { (fact) } } }
                div.callees {
                    @for (part, share) in parts(steps) {
                        @let text = format!("{} {}", part.label(), percent(share));
                        div.node style=(format!("width:{:.2}%", 100.0 * share)) { button type="button" title=(text) { (text) } }
                    }
                }
                (trend(&steps.trend))
                p.quiet { "Counted by " (steps.source.description()) ". Times are the host's." }
            }
        }
    }
}

fn trend(points: &[TrendPoint]) -> Markup {
    let [first, .., last] = points else { return html! {} };
    let longest_ns = points.iter().map(|point| point.mean_ns).max().unwrap_or(0).max(1) as f64;
    let span_ns = last.end_ns.saturating_sub(first.end_ns).max(1) as f64;
    let place = |point: &TrendPoint| {
        let x = SIZE.0 * point.end_ns.saturating_sub(first.end_ns) as f64 / span_ns;
        format!("{x:.1},{:.1}", 1.0 + (SIZE.1 - 1.0) * (1.0 - point.mean_ns as f64 / longest_ns))
    };
    html! {
        p.quiet { "Mean step time over " (duration(span_ns as u64)) ", on a scale from 0 to " (milliseconds(longest_ns / 1e6)) }
        svg.trend viewBox=(format!("0 0 {} {}", SIZE.0, SIZE.1)) preserveAspectRatio="none" role="img" aria-label="Step time over the run" {
            polyline points=(Vec::from_iter(points.iter().map(place)).join(" ")) {}
        }
    }
}
