//! Load, warm-up, steady and shutdown, from the shape of the history.

use observer_model::SECOND_NS;

use super::slices::{SliceHistory, TimeSlice};
use super::tally::{PhaseTally, Quantity, TallySubject};
use super::topology::Topology;
use super::verdict::gpu::GpuEvidence;
use super::view::PhaseView;
use crate::percentile::nearest_rank;
use crate::state::phases::tally::Quantity::*;

/// Counters come once a second, so anything shorter cannot be told from its neighbour.
const SHORTEST_NS: u64 = SECOND_NS;
/// Less steady work than this leaves nothing to hold the other phases against.
const SHORTEST_STEADY_NS: u64 = 3 * SECOND_NS / 2;
/// Reading or growing more slowly than this, in bytes a second, is not loading.
const LOADING_RATE: f64 = 16.0 * (1 << 20) as f64;
/// Loading takes in data this many times as fast as the job does later.
const LOADING_FACTOR: f64 = 4.0;
/// Loading pauses for imports and the like, but fills at least this much of its phase.
const LOADING_SHARE: f64 = 0.25;
/// Work has begun at this share of its usual pace: loading launches a few kernels too.
const BEGUN: f64 = 0.1;
/// From this share of its usual pace the job is warm.
const WARM: f64 = 0.5;

#[derive(Clone, Copy)]
pub(super) struct JobLifetime {
    pub end_ns: u64,
    pub saw_birth: bool,
    pub has_exited: bool,
}

/// In order, with no gap. There is always a steady phase.
pub(super) fn phases(
    history: &SliceHistory,
    topology: &Topology,
    life: JobLifetime,
) -> Vec<(&'static str, TimeSlice)> {
    let all = &history.slices[..];
    let count =
        all.iter().take_while(|slice| slice.from_ns < life.end_ns).count().max(1).min(all.len());
    let time_at =
        |place: usize| all.get(place).map_or(life.end_ns, |slice| slice.from_ns).min(life.end_ns);
    let length = |from: usize, to: usize| time_at(to).saturating_sub(time_at(from));
    let view =
        |place: usize| PhaseView::whole(topology, &all[place].tally, length(place, place + 1));
    let views: Vec<_> = (0..count).map(view).collect();

    let is_sound = |&[_, steady, shutdown]: &[usize; 3]| {
        let steady_ns = length(steady, shutdown);
        steady_ns >= SHORTEST_STEADY_NS && length(shutdown, count) <= steady_ns
    };
    let cuts = [on_gpu(&views, life), on_cpu(&views, life)].into_iter().flatten().find(is_sound);
    let [mut warm_up, mut steady, mut shutdown] = cuts.unwrap_or([0, 0, count]);
    if length(shutdown, count) < SHORTEST_NS {
        shutdown = count;
    }
    if length(0, warm_up) < SHORTEST_NS {
        warm_up = 0;
    }
    if length(warm_up, steady) < SHORTEST_NS {
        steady = warm_up;
    }
    // What is left after the last process has gone is the last phase's.
    let shutdown = if shutdown == count { all.len() } else { shutdown };
    let places = [0, warm_up, steady, shutdown, all.len()];
    let named = ["load", "warm-up", "steady", "shutdown"].into_iter().zip(places.windows(2));
    let join = |(name, ends): (&'static str, &[usize])| {
        let mut tally = PhaseTally::default();
        for slice in &all[ends[0]..ends[1]] {
            tally.merge(&slice.tally);
        }
        (name, TimeSlice { from_ns: time_at(ends[0]), to_ns: time_at(ends[1]), tally })
    };
    named.filter(|(_, ends)| ends[0] < ends[1]).map(join).collect()
}

/// Where warm-up, steady and shutdown begin, for a job that uses a GPU or counts steps.
fn on_gpu(views: &[PhaseView], life: JobLifetime) -> Option<[usize; 3]> {
    let own_busy = |view: PhaseView| {
        GpuEvidence::of(view).gpus.iter().filter_map(|gpu| gpu.busy).sum::<f64>() * view.ns()
    };
    let pace = fastest([
        pace(views, |view| view.sum(Steps)),
        pace(views, |view| view.sum(Launches) + view.sum(Graphs)),
        pace(views, own_busy),
        pace(views, |view| view.sum(GpuWait)),
    ]);
    let begun = pace.iter().position(|&pace| pace >= BEGUN)?;
    let warm = pace.iter().position(|&pace| pace >= WARM)?;
    let shutdown = shutdown(&pace, life);
    let loaded = loaded(&views[..shutdown]);
    // A server that was idle at the attach was not loading.
    let is_start = life.saw_birth || loaded > 0;
    // Memory that still grows is warming up, unless that is only a reading that came late.
    let growing_ns: u64 = views[..loaded].iter().skip(warm).map(|view| view.duration_ns).sum();
    let steady = if growing_ns > SHORTEST_STEADY_NS { loaded } else { warm };
    Some(if is_start { [begun, steady, shutdown] } else { [0, 0, shutdown] })
}

/// The same for any other job, whose warm-up cannot be told.
fn on_cpu(views: &[PhaseView], life: JobLifetime) -> Option<[usize; 3]> {
    let active = [UserTime, SystemTime, QueueTime, ReadWait, WriteWait, GpuWait];
    let pace = pace(views, |view| active.map(|quantity| view.sum(quantity)).iter().sum());
    let early = Some(shutdown(&pace, life)).filter(|&place| 2 * place >= views.len());
    let shutdown = early.unwrap_or(views.len());
    let loaded = loaded(&views[..shutdown]);
    Some([loaded, loaded, shutdown])
}

/// After the last work of a job that ended.
fn shutdown(pace: &[f64], life: JobLifetime) -> usize {
    let last = pace.iter().rposition(|&pace| pace >= BEGUN).filter(|_| life.has_exited);
    last.map_or(pace.len(), |place| place + 1)
}

/// After the last of the slices at the start that take in much more data than later ones.
fn loaded(views: &[PhaseView]) -> usize {
    let intake = |view: &PhaseView| {
        let grown = |layer: Quantity| view.tally.get(TallySubject::Job, layer).max(0.0);
        let on_device = grown(DeviceMemory).max(grown(DriverMemory));
        view.per_second(view.sum(Read).max(grown(HostMemory)) + on_device)
    };
    // By place, so that a short steady phase after a long load still sets the level.
    let later = &views[views.len() * 2 / 3..];
    let usual =
        nearest_rank(later.iter().map(|view| (intake(view), view.ns())), 0.5).unwrap_or(0.0);
    let (mut loading_ns, mut all_ns, mut end) = (0.0, 0.0, 0);
    for (place, view) in views.iter().enumerate() {
        all_ns += view.ns();
        if intake(view) >= LOADING_RATE.max(LOADING_FACTOR * usual) {
            loading_ns += view.ns();
            end = if loading_ns >= LOADING_SHARE * all_ns { place + 1 } else { end };
        }
    }
    end
}

/// Each slice's rate of some work, as a share of the rate at which most of that work was done.
fn pace(views: &[PhaseView], work: impl Fn(PhaseView) -> f64) -> Vec<f64> {
    let rates: Vec<_> = views.iter().map(|&view| (work(view) / view.ns(), work(view))).collect();
    let usual = nearest_rank(rates.iter().copied(), 0.5).unwrap_or(0.0);
    rates.iter().map(|&(rate, _)| if usual > 0.0 { rate / usual } else { 0.0 }).collect()
}

fn fastest<const N: usize>(paces: [Vec<f64>; N]) -> Vec<f64> {
    let faster = |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a.max(b)).collect();
    paces.into_iter().reduce(faster).unwrap_or_default()
}
