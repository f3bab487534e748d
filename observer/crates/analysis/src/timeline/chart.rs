//! A finished timeline: what the report, the terminal view and the exports all draw.

use std::collections::{BTreeMap, BTreeSet};

use observer_model::gpu_name;

use super::grid::{Grid, TimeAxis, TrackCell};
use super::signal::{Panel, TrackOwner, TrackSignal};
use super::stacks::MemoryStack;
use crate::summary::{GapSummary, Summary};

/// A finished timeline.
#[derive(Clone, Debug, PartialEq)]
pub struct Chart {
    /// When the session began, from which findings count their times.
    pub origin_ns: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    pub step_ns: u64,
    /// By signal. Each has [`Self::columns`] cells.
    pub tracks: Vec<Track>,
    /// By start.
    pub bands: Vec<Band>,
    pub gaps: Vec<GapSummary>,
    pub stacks: Vec<MemoryStack>,
}

/// One signal of one rank or GPU over time.
#[derive(Clone, Debug, PartialEq)]
pub struct Track {
    pub signal: TrackSignal,
    pub owner: TrackOwner,
    pub host: Option<String>,
    /// For a GPU, the ranks that are on it.
    pub ranks: BTreeSet<u32>,
    /// For a GPU's memory, its size.
    pub limit: Option<u64>,
    pub cells: Vec<TrackCell>,
}

/// One occurrence of a phase.
#[derive(Clone, Debug, PartialEq)]
pub struct Band {
    pub name: String,
    pub rank: Option<u32>,
    pub is_nested: bool,
    pub start_ns: u64,
    pub end_ns: u64,
}

impl Track {
    pub fn is_of(&self, rank: Option<u32>) -> bool {
        rank.is_none_or(|rank| self.owner == TrackOwner::Rank(rank) || self.ranks.contains(&rank))
    }

    /// The highest value, and the first cell that has it.
    pub fn peak(&self) -> Option<(usize, f64)> {
        peak(&self.cells)
    }

    /// Such as `rank 3` or `GPU 0`.
    pub fn whose(&self) -> String {
        match self.owner {
            TrackOwner::Rank(rank) => format!("rank {rank}"),
            TrackOwner::Job => "job".into(),
            TrackOwner::Gpu(index) => gpu_name(index),
        }
    }
}

fn peak(cells: &[TrackCell]) -> Option<(usize, f64)> {
    let known = cells.iter().enumerate().filter_map(|(at, it)| Some((at, it.known()?.high)));
    known.reduce(|best, it| if it.1 > best.1 { it } else { best })
}

impl Chart {
    pub(super) fn new<'a>(
        grid: Grid,
        end_ns: u64,
        marked: impl Iterator<Item = &'a Band>,
        stacks: Vec<MemoryStack>,
        summary: &Summary,
    ) -> Self {
        let TimeAxis { start_ns, step_ns } = grid.axis;
        let mut users = BTreeMap::<u32, BTreeSet<u32>>::new();
        for process in &summary.processes {
            let by_layers = process.memory.layers.iter().map(|it| it.index);
            for index in process.gpu.devices.iter().map(|it| it.index).chain(by_layers).flatten() {
                users.entry(index).or_default().extend(process.rank);
            }
        }
        // A node's other GPUs are other jobs'. Where none is known to be ours, any may be.
        let is_ours = |owner: TrackOwner| {
            owner.gpu().is_none_or(|it| users.is_empty() || users.contains_key(&it))
        };
        let tracks = grid.series.into_iter().filter(|it| is_ours(it.0.1)).map(
            |((signal, owner), series)| {
                let device = summary.devices.iter().find(|it| Some(it.index) == owner.gpu());
                Track {
                    signal,
                    owner,
                    host: summary.session.host.clone(),
                    ranks: owner.gpu().and_then(|it| users.get(&it).cloned()).unwrap_or_default(),
                    limit: device
                        .and_then(|it| it.total_bytes)
                        .filter(|_| signal == TrackSignal::DeviceUsed),
                    cells: series.cells,
                }
            },
        );

        let inferred = summary.phases.iter().flatten().filter(|it| it.inferred).map(|it| Band {
            name: it.name.clone(),
            rank: it.rank,
            is_nested: false,
            start_ns: it.start_ns,
            end_ns: it.end_ns,
        });
        let within = |at_ns: u64| at_ns.clamp(start_ns, end_ns);
        let clip =
            |it: Band| Band { start_ns: within(it.start_ns), end_ns: within(it.end_ns), ..it };
        let bands = marked.cloned().chain(inferred).map(clip).filter(|it| it.start_ns < it.end_ns);
        let clip = |it: &GapSummary| GapSummary {
            start_ns: within(it.start_ns),
            end_ns: within(it.end_ns),
            ..it.clone()
        };
        let gaps = summary.coverage.gaps.iter().map(clip).filter(|it| it.start_ns < it.end_ns);

        let (tracks, bands, gaps) = (tracks.collect(), bands.collect(), gaps.collect());
        let origin_ns = summary.session.start_ns.unwrap_or(start_ns);
        let mut chart = Self { origin_ns, start_ns, end_ns, step_ns, tracks, bands, gaps, stacks };
        chart.blank_gaps(summary);
        chart.tracks.retain(|it| it.peak().is_some());
        chart.bands.sort_by_key(|it| (it.start_ns, std::cmp::Reverse(it.end_ns)));
        chart
    }

    /// No level is held across a time from which nothing at all is known.
    fn blank_gaps(&mut self, summary: &Summary) {
        let axis = TimeAxis { start_ns: self.start_ns, step_ns: self.step_ns };
        for gap in
            self.gaps.iter().filter(|it| ["journal", "observer", "samples"].contains(&&*it.signal))
        {
            let rank =
                summary.processes.iter().find(|it| Some(it.pid) == gap.pid).and_then(|it| it.rank);
            for track in self.tracks.iter_mut().filter(|it| it.is_of(rank)) {
                let inside =
                    track.cells.get_mut(axis.cell(gap.start_ns) + 1..axis.cell(gap.end_ns));
                inside.into_iter().for_each(|it| it.fill(TrackCell::GAP));
            }
        }
    }

    pub fn columns(&self) -> usize {
        ((self.end_ns - self.start_ns) / self.step_ns) as usize + 1
    }

    /// When a cell begins.
    pub fn time_ns(&self, column: usize) -> u64 {
        self.start_ns + column as u64 * self.step_ns
    }

    /// Since the session began.
    pub fn seconds(&self, at_ns: u64) -> f64 {
        at_ns.saturating_sub(self.origin_ns) as f64 / 1e9
    }

    /// The same with at most this many columns.
    pub fn coarsened(&self, columns: usize) -> Self {
        let step_ns = self.step_ns * self.columns().div_ceil(columns.max(1)) as u64;
        self.resampled(self.start_ns, self.end_ns, step_ns)
    }

    fn resampled(&self, start_ns: u64, end_ns: u64, step_ns: u64) -> Self {
        let axis = TimeAxis { start_ns, step_ns };
        let track = |track: &Track| {
            let mut cells = vec![TrackCell::GAP; axis.cell(end_ns) + 1];
            for (column, &cell) in track.cells.iter().enumerate() {
                let [first, last] = [self.time_ns(column), self.time_ns(column + 1) - 1];
                let touched = &mut cells[axis.cell(first)..=axis.cell(last.min(end_ns))];
                touched.iter_mut().for_each(|it| *it = it.and(cell));
            }
            Track { cells, host: track.host.clone(), ranks: track.ranks.clone(), ..*track }
        };
        let tracks = self.tracks.iter().map(track).collect();
        let (bands, gaps, stacks) = (self.bands.clone(), self.gaps.clone(), self.stacks.clone());
        Self { origin_ns: self.origin_ns, start_ns, end_ns, step_ns, tracks, bands, gaps, stacks }
    }

    /// The hosts of one job on the first one's clock. Each comes with how far its own is ahead.
    pub fn join(mut hosts: Vec<(Self, i64)>) -> Option<Self> {
        if hosts.len() < 2 {
            return hosts.pop().map(|it| it.0);
        }
        for (chart, ahead_ns) in &mut hosts {
            let length_ns = chart.end_ns - chart.start_ns;
            let bands = chart.bands.iter_mut().flat_map(|it| [&mut it.start_ns, &mut it.end_ns]);
            let gaps = chart.gaps.iter_mut().flat_map(|it| [&mut it.start_ns, &mut it.end_ns]);
            for at_ns in bands.chain(gaps).chain([&mut chart.start_ns]) {
                *at_ns = at_ns.saturating_add_signed(ahead_ns.saturating_neg());
            }
            chart.end_ns = chart.start_ns + length_ns;
        }
        let charts = || hosts.iter().map(|it| &it.0);
        let start_ns = charts().map(|it| it.start_ns).min()?;
        let end_ns = charts().map(|it| it.end_ns).max()?;
        let columns = charts().map(Self::columns).max()? as u64;
        let step_ns = charts().map(|it| it.step_ns).max()?.max((end_ns - start_ns) / (2 * columns));
        let mut all =
            charts().map(|it| it.resampled(start_ns, end_ns, step_ns)).reduce(|mut all, it| {
                all.tracks.extend(it.tracks);
                all.bands.extend(it.bands.into_iter().filter(|it| it.rank.is_some()));
                all.gaps.extend(it.gaps);
                all.stacks.extend(it.stacks);
                all
            })?;
        all.origin_ns = all.origin_ns.min(start_ns);
        all.tracks.sort_by_key(|it| (it.signal, it.owner));
        all.bands.sort_by_key(|it| it.start_ns);
        Some(all)
    }

    pub fn ranks(&self) -> BTreeSet<u32> {
        self.tracks.iter().filter_map(|it| it.owner.rank()).collect()
    }

    /// Those that have anything but zeros.
    pub fn panels(&self) -> BTreeSet<Panel> {
        let drawn = self.tracks.iter().filter(|it| it.peak().is_some_and(|peak| peak.1 > 0.0));
        drawn.map(|it| it.signal.panel()).collect()
    }

    /// Each signal of a panel as one track, from the lowest of its owners to the highest. With a
    /// rank, only that one and its GPUs count.
    pub fn envelopes(&self, panel: Panel, rank: Option<u32>) -> Vec<Track> {
        let mut envelopes = Vec::<Track>::new();
        let has_ranks =
            |signal| self.tracks.iter().any(|it| it.signal == signal && it.owner.rank().is_some());
        for track in self.tracks.iter().filter(|it| it.signal.panel() == panel && it.is_of(rank)) {
            // A launcher's small figures would pull the lower edge of its ranks' down.
            let is_beside = track.owner == TrackOwner::Job && has_ranks(track.signal);
            match envelopes.last_mut().filter(|it| it.signal == track.signal) {
                Some(all) => {
                    all.limit = all.limit.max(track.limit);
                    for (cell, &more) in all.cells.iter_mut().zip(&track.cells) {
                        let low =
                            if is_beside && cell.known().is_some() { cell.low } else { more.low };
                        *cell = cell.and(TrackCell { low, ..more });
                    }
                }
                None => envelopes.push(track.clone()),
            }
        }
        envelopes
    }

    /// The layer that best tells what a rank, or the job, itself holds of its GPUs, or else of the
    /// host.
    pub fn own_memory(&self, rank: Option<u32>) -> Option<Track> {
        let mut layers = self.envelopes(Panel::Memory, rank);
        layers.extend(self.envelopes(Panel::HostMemory, rank));
        let order = [
            TrackSignal::Allocated,
            TrackSignal::Traced,
            TrackSignal::Driver,
            TrackSignal::DeviceUsed,
            TrackSignal::Resident,
        ];
        let is_used = |it: &&Track| it.peak().is_some_and(|peak| peak.1 > 0.0);
        order
            .iter()
            .find_map(|&signal| layers.iter().filter(is_used).find(|it| it.signal == signal))
            .cloned()
    }
}
