//! Findings, ranks, call sites and sessions.

use std::cmp::Reverse;

use observer_analysis::{Finding, SessionView, Severity};
use observer_journal::SessionEntry;
use observer_model::text::printable;
use observer_model::units::duration;
use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Paragraph, Row, TableState, Wrap};
use serde_json::json;

use crate::query;
use crate::table::{Table, TextTable};

/// The room for a site's figures. Its place gets the rest, and is cut at the front to fit.
const SITE_FIGURES_COLUMNS: usize = 50;

pub(super) fn headline(finding: &Finding) -> Line<'static> {
    let colour = match finding.severity {
        Severity::Info => Color::Blue,
        Severity::Warning => Color::Yellow,
        Severity::Critical => Color::Red,
    };
    vec![
        format!("{}: ", finding.severity.name()).fg(colour).bold(),
        printable(&finding.title).bold(),
    ]
    .into()
}

pub(super) fn findings(frame: &mut Frame, area: Rect, picture: &SessionView, first: &mut usize) {
    let (summary, mut lines) = (&picture.summary, Vec::new());
    for finding in &summary.findings {
        let step = vec!["Try: ".bold(), printable(&finding.next_step).into()];
        lines.extend([
            headline(finding),
            printable(&finding.message).into(),
            step.into(),
            Line::default(),
        ]);
    }
    lines.extend(
        summary
            .findings
            .is_empty()
            .then(|| ["No findings".into(), Line::default()])
            .into_iter()
            .flatten(),
    );
    for phase in summary.phases.iter().flatten() {
        let verdict =
            format!("Phase {}, {}: {}. ", phase.name, duration(phase.duration_ns), phase.limit);
        lines.push(vec![printable(&verdict).bold(), printable(&phase.why).into()].into());
    }
    // Wrapping at words takes a little more room than this.
    let rows: usize =
        lines.iter().map(|line| line.width() * 9 / 8 / usize::from(area.width.max(1)) + 1).sum();
    *first = rows.saturating_sub(area.height.into()).min(*first);
    let scroll = (u16::try_from(*first).unwrap_or(u16::MAX), 0);
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: true }).scroll(scroll), area);
}

pub(super) fn ranks(frame: &mut Frame, area: Rect, picture: &SessionView, chosen: &mut usize) {
    let mut table = Table::new(&query::TOTALS);
    query::by_rank(&mut table, picture, &[]);
    let keys =
        ["rank", "findings", "late_ns", "peak_gpu_bytes", "peak_host_bytes", "launches", "cpu_ns"];
    let more = ["gpu_wait_share", "read_bytes", "major_faults", "to_device_bytes", "host"];
    draw(frame, area, &table.only(&[&keys[..], &more].concat()), chosen, "No process was seen.");
}

pub(super) fn sites(
    frame: &mut Frame,
    area: Rect,
    picture: &SessionView,
    rank: Option<u32>,
    chosen: &mut usize,
) {
    let processes = picture
        .summary
        .hosts()
        .flat_map(|host| &host.processes)
        .filter(|process| rank.is_none() || process.rank == rank);
    let mut sites: Vec<_> = processes
        .flat_map(|of| of.memory.sites.iter().flatten().map(move |site| (of, site)))
        .collect();
    sites.sort_by_key(|owned_site| Reverse(owned_site.1.live_bytes));
    let mut table = Table::new(&["live_bytes", "blocks", "pool", "rank", "sampled", "place"]);
    let room = usize::from(area.width).saturating_sub(SITE_FIGURES_COLUMNS).max(20);
    for (process, site) in sites {
        let skipped = site.place.chars().count().saturating_sub(room);
        let place = format!(
            "{}{}",
            if skipped > 0 { "…" } else { "" },
            String::from_iter(site.place.chars().skip(skipped))
        );
        table.push(json!([
            site.live_bytes,
            site.live_count,
            site.pool,
            process.rank,
            !site.exact,
            place
        ]));
    }
    draw(frame, area, &table, chosen, "No call site holds memory. Sites are seen with eBPF alone.");
}

pub(super) fn sessions(
    frame: &mut Frame,
    area: Rect,
    sessions: &[SessionEntry],
    chosen: &mut usize,
) {
    let mut table = Table::new(&["session_id", "start_ns", "status", "path"]);
    for SessionEntry { id, started_ns, status, path, .. } in sessions {
        table.push(json!([id, started_ns, status, path.to_string_lossy()]));
    }
    draw(frame, area, &table, chosen, "No session.");
}

/// Columns that do not fit are left out, from the right.
fn draw(frame: &mut Frame, area: Rect, table: &Table, chosen: &mut usize, if_empty: &str) {
    let TextTable { mut columns, rows } = table.worded();
    if rows.is_empty() {
        return frame.render_widget(Paragraph::new(if_empty), area);
    }
    let mut left = usize::from(area.width) + 2;
    columns.retain_mut(|column| {
        let fits = column.width + 2 <= left || !column.is_figure && left > 12;
        column.width = column.width.min(left.saturating_sub(2));
        left = if fits { left - column.width - 2 } else { 0 };
        fits
    });
    let row = |cells: Vec<String>| {
        Row::new(cells.into_iter().zip(&columns).map(|(text, column)| match column.is_figure {
            true => Line::from(text).right_aligned(),
            false => Line::from(text),
        }))
    };
    *chosen = (*chosen).min(rows.len() - 1);
    let table = widgets::Table::new(
        rows.into_iter().map(row),
        columns.iter().map(|column| Constraint::Length(column.width as u16)),
    )
    .header(row(columns.iter().map(|column| column.title.to_uppercase()).collect()).dim())
    .column_spacing(2)
    .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(*chosen));
}
