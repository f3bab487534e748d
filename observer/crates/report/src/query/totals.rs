//! What a session, a rank or a phase used.

use std::collections::BTreeSet;

use observer_analysis::summary::ProcessSummary;
use observer_analysis::timeline::TrackSignal;
use observer_analysis::{SessionView, Summary, total};
use serde_json::json;

use super::{has_gap, is_among};
use crate::table::Table;

pub const TOTALS: [&str; 18] = [
    "session_id",
    "host",
    "rank",
    "duration_ns",
    "peak_gpu_bytes",
    "peak_device_bytes",
    "peak_host_bytes",
    "launches",
    "to_device_bytes",
    "to_host_bytes",
    "estimated",
    "cpu_ns",
    "major_faults",
    "read_bytes",
    "written_bytes",
    "late_ns",
    "gpu_wait_share",
    "findings",
];
pub const PHASES: [&str; 16] = [
    "session_id",
    "phase",
    "rank",
    "count",
    "duration_ns",
    "limit",
    "confidence",
    "peak_gpu_bytes",
    "peak_host_bytes",
    "launches",
    "estimated",
    "cpu_ns",
    "major_faults",
    "read_bytes",
    "written_bytes",
    "why",
];

pub fn by_session(table: &mut Table, picture: &SessionView, ranks: &[u32]) {
    row(table, picture, None, ranks);
}

/// A job without ranks is one row.
pub fn by_rank(table: &mut Table, picture: &SessionView, ranks: &[u32]) {
    let all: BTreeSet<_> =
        processes(&picture.summary, &[]).filter_map(|hosted| hosted.1.rank).collect();
    if all.is_empty() {
        return by_session(table, picture, ranks);
    }
    for rank in all.into_iter().filter(|&rank| is_among(ranks, Some(rank))) {
        row(table, picture, Some(rank), &[rank]);
    }
}

fn processes<'a>(
    summary: &'a Summary,
    ranks: &'a [u32],
) -> impl Iterator<Item = (&'a Summary, &'a ProcessSummary)> {
    let all =
        summary.hosts().flat_map(|host| host.processes.iter().map(move |process| (host, process)));
    all.filter(|hosted| is_among(ranks, hosted.1.rank))
}

fn row(table: &mut Table, picture: &SessionView, rank: Option<u32>, ranks: &[u32]) {
    let SessionView { summary, before, bounds, chart } = picture;
    let Some((host, _)) = processes(summary, ranks).next() else { return };
    type UnlistedFigure = fn(&Summary) -> Option<u64>;
    let counted = |figure: fn(&ProcessSummary) -> Option<u64>, others: UnlistedFigure| {
        let sum = |summary: &Summary| {
            let unlisted = summary.hosts().filter(|_| ranks.is_empty()).filter_map(others);
            let listed = processes(summary, ranks).filter_map(|hosted| figure(hosted.1));
            listed.chain(unlisted).reduce(u64::saturating_add)
        };
        Some(sum(summary)?.saturating_sub(before.as_ref().and_then(sum).unwrap_or(0)))
    };
    let peak = |signals: &[TrackSignal]| {
        let tracks = chart
            .iter()
            .flat_map(|chart| &chart.tracks)
            .filter(|track| signals.contains(&track.signal));
        let own = tracks
            .filter(|track| ranks.is_empty() || ranks.iter().any(|&rank| track.is_of(Some(rank))));
        own.filter_map(|track| Some(track.peak()?.1 as u64)).max()
    };
    let start_ns =
        processes(summary, ranks).map(|hosted| hosted.1.start_ns).min().max(Some(bounds.0));
    let end_ns = processes(summary, ranks)
        .filter_map(|hosted| hosted.1.end_ns.or(hosted.0.session.end_ns))
        .max();
    let member = summary
        .ranks
        .iter()
        .flat_map(|ranks| &ranks.members)
        .find(|member| Some(member.rank) == rank);
    let findings = summary.findings.iter().filter(|finding| is_among(ranks, finding.rank()));
    let is_estimated = |process: &ProcessSummary| {
        process.gpu.launches.is_some_and(|launches| !launches.exact)
            || process.gpu.copies.is_some_and(|copies| !copies.exact)
    };
    table.push(json!([
        host.session.id,
        host.session.host,
        rank,
        end_ns.zip(start_ns).map(|(end_ns, start_ns)| end_ns.saturating_sub(start_ns)),
        peak(&[
            TrackSignal::Driver,
            TrackSignal::Traced,
            TrackSignal::Reserved,
            TrackSignal::Allocated
        ]),
        peak(&[TrackSignal::DeviceUsed]),
        peak(&[TrackSignal::Resident, TrackSignal::JobResident]),
        counted(|process| Some(process.gpu.launches?.count), |host| host.other_processes.launches),
        counted(|process| Some(process.gpu.copies?.to_device_bytes), |_| None),
        counted(|process| Some(process.gpu.copies?.to_host_bytes), |_| None),
        processes(summary, ranks).any(|hosted| is_estimated(hosted.1))
            || has_gap(summary, ranks, *bounds),
        counted(
            |process| process.host.cpu.map(|cpu| total([cpu.user_ns, cpu.system_ns])),
            |host| host.other_processes.cpu_ns
        ),
        counted(
            |process| Some(process.host.faults?.major),
            |host| host.other_processes.major_faults
        ),
        counted(
            |process| Some(process.host.disk?.read_bytes),
            |host| host.other_processes.read_bytes
        ),
        counted(
            |process| Some(process.host.disk?.written_bytes),
            |host| host.other_processes.written_bytes
        ),
        member.and_then(|member| member.late_ns),
        member.and_then(|member| member.gpu_wait_share),
        Vec::from_iter(findings.map(|finding| <&str>::from(finding.kind)).collect::<BTreeSet<_>>())
            .join(" "),
    ]));
}

/// A phase of the whole job is every rank's.
pub fn by_phase(table: &mut Table, picture: &SessionView, ranks: &[u32]) {
    let summary = &picture.summary;
    for phase in summary.phases.iter().flatten() {
        if !picture.overlaps(phase.start_ns, phase.end_ns)
            || phase.rank.is_some() && !is_among(ranks, phase.rank)
        {
            continue;
        }
        let on_gpu = [phase.memory.driver, phase.memory.device, phase.memory.allocator];
        table.push(json!([
            summary.session.id,
            phase.parent.iter().chain([&phase.name]).cloned().collect::<Vec<_>>().join(" / "),
            phase.rank,
            phase.count,
            phase.duration_ns,
            phase.limit,
            phase.confidence,
            on_gpu.iter().flatten().map(|layer| layer.peak_bytes).max(),
            phase.memory.host.map(|layer| layer.peak_bytes),
            phase.launches.map(|launches| launches.count),
            phase.launches.is_some_and(|launches| launches.estimated)
                || has_gap(summary, phase.rank.as_slice(), (phase.start_ns, phase.end_ns)),
            phase.cpu.map(|cpu| total([cpu.user_ns, cpu.system_ns])),
            phase.major_faults,
            phase.disk.map(|disk| disk.read_bytes),
            phase.disk.map(|disk| disk.written_bytes),
            phase.why,
        ]));
    }
}
