//! How fast allocations and frees can be recorded with the budget off, and whether the counts still
//! add up when they cannot.

use anyhow::{Result, ensure};

use super::rig::{Estimate, Observer, ResultRow, Rig, Slice, SlicedJob, TargetRange, number};

const EVENTS_A_SECOND: f64 = 200_000.0;
/// The paced run aims this much higher, so that it does not fall short by chance.
const HEADROOM: f64 = 1.3;
/// Long enough that the queues cannot hide a writer that is too slow.
const PACED_SECONDS: f64 = 10.0;
const FLAT_OUT_SECONDS: f64 = 2.0;
/// Several times what the ring holds.
const STALLED_CALLS: u32 = 500_000;
/// This caller branches on a call's result, as the CUDA runtime does.
const CHECKED: &str = "--op alloc-or-exit";
/// This one overwrites the result first, so the probe at the end of a free is single-stepped.
const UNCHECKED: &str = "--op alloc";

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let calls = |seconds| (HEADROOM * EVENTS_A_SECOND * rig.seconds(seconds).as_secs_f64()) as u64;
    let seconds = rig.seconds(FLAT_OUT_SECONDS).as_secs_f64();
    let flat_out = EventCounts::measure(rig, &format!("{CHECKED} --seconds {seconds}"), false)?;
    let stepped = EventCounts::measure(rig, &format!("{UNCHECKED} --seconds {seconds}"), false)?;

    // A probed call takes a good part of the time between two, and `--rate` leaves that out.
    let spare_ns = 1e9 / (HEADROOM * EVENTS_A_SECOND) - flat_out.made.cpu_ns_per_call();
    let work = SlicedJob::work_for(rig, spare_ns.max(0.0))?;
    let paced = EventCounts::measure(
        rig,
        &format!("{CHECKED} --work {work} --calls {}", calls(PACED_SECONDS)),
        false,
    )?;

    let stalled = EventCounts::measure(rig, &format!("{CHECKED} --calls {STALLED_CALLS}"), true)?;
    ensure!(stalled.lost > 0.0, "a stopped observer lost none of {STALLED_CALLS} events");

    let rate = |measure, counts: &EventCounts| {
        ResultRow::new(measure, Estimate::single(counts.made.calls_per_second() / 1e3), "k/s")
            .beside(format!("by CPU time {:.0}k/s", 1e6 / counts.made.cpu_ns_per_call()))
    };
    Ok(vec![
        rate("Events, paced", &paced).target(TargetRange::AtLeast(EVENTS_A_SECOND / 1e3)),
        paced.row("Not in the journal, paced", paced.made.calls - paced.recorded),
        rate("Events, flat out", &flat_out),
        rate("The same, from a caller that overwrites the result", &stepped),
        flat_out.row("Neither recorded nor counted as lost, flat out", flat_out.unexplained()),
        stalled.row("The same, with the observer stopped", stalled.unexplained()),
    ])
}

struct EventCounts {
    made: Slice,
    recorded: f64,
    /// By the kernel, and so to the ledger too.
    lost: f64,
    /// On the way to the journal, after the ledger had them.
    dropped: f64,
    exact: bool,
}

impl EventCounts {
    /// With `stall`, the observer is stopped while the job runs: past the limit on any machine.
    fn measure(rig: &Rig, flags: &str, stall: bool) -> Result<Self> {
        let job = SlicedJob::rate(rig, flags, None)?;
        let observer = Observer::attach(rig, &[job.pid()], &["--budget", "off"])?;
        if stall {
            observer.process.signal(libc::SIGSTOP)?;
        }
        let made = job.slice()?;
        observer.process.signal(libc::SIGCONT)?;
        let session = observer.stop()?;
        let lost = number(&session.summary, "/coverage/lost_events")?;
        let dropped = number(&session.summary, "/coverage/dropped_records")?;
        let exact = session.summary["processes"][0]["device_memory"]["exact"] == true;
        ensure!(
            exact == (lost == 0.0),
            "{lost} events were lost, and the ledger has exact={exact}"
        );
        Ok(Self { made, recorded: session.records(&["allocation", "free"])?, lost, dropped, exact })
    }

    fn unexplained(&self) -> f64 {
        self.made.calls - self.recorded - self.lost - self.dropped
    }

    fn row(&self, measure: &str, events: f64) -> ResultRow {
        let Self { made: Slice { calls, .. }, recorded, lost, dropped, exact } = self;
        let ledger = if *exact { "exact" } else { "inexact" };
        ResultRow::new(measure, Estimate::single(events), " events")
            .target(TargetRange::Within(0.0))
            .beside(format!(
                "{calls} made, {recorded} recorded, {lost} lost, {dropped} dropped; {ledger}"
            ))
    }
}
