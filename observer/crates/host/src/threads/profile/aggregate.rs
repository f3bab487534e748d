//! Unwinds samples, and counts those that are alike into records.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use observer_model::{Body, Frame, Pid, Profile, Record, SampledStack};

use super::ThreadSample;
use crate::Clock;
use crate::queue::QueueReceiver;
use crate::target::{Mappings, ProcView};
use crate::threads::unwind::{FrameDetail, Unwinder, UnwoundStack};

/// The time between records is a tenth of the time so far, within these bounds.
const PERIOD: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// Samples that wait for their names.
const MAX_PENDING: usize = 1024;
/// A process's mappings are read again this soon for code that they lack, and this soon anyway.
const REFRESH: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// Of text in a record's frames, which escapes can make six times as long in the journal.
const MAX_FRAME_BYTES: usize = 96 << 10;

pub(super) fn run(clock: Clock, samples: &QueueReceiver<ThreadSample>, records: &Sender<Record>) {
    let (began, mut unwinder) = (Instant::now(), Unwinder::new(FrameDetail::Functions));
    let mut spaces = BTreeMap::new();
    let mut is_open = true;
    while is_open {
        let due = Instant::now() + (began.elapsed() / 10).clamp(PERIOD.0, PERIOD.1);
        let (start_ns, mut pending) = (clock.now_ns(), BTreeMap::<_, Vec<_>>::new());
        for _ in 0..MAX_PENDING {
            let Some(left) = due.checked_duration_since(Instant::now()) else { break };
            match samples.pop_timeout(left) {
                Ok(mut taken) => {
                    let stack = unwind(&mut unwinder, &mut spaces, &mut taken);
                    pending.entry(taken.pid).or_default().push((taken, stack));
                }
                Err(error) => {
                    is_open = error == RecvTimeoutError::Timeout;
                    break;
                }
            }
        }
        let timestamp_ns = clock.now_ns();
        spaces.retain(|pid, _| pending.contains_key(pid));
        unwinder.name(pending.values().flatten().map(|(_, stack)| stack));
        for (pid, samples) in pending {
            let named = samples.into_iter().map(|(taken, stack)| (taken, unwinder.frames(&stack)));
            for profile in count(pid, start_ns, named) {
                is_open &= records
                    .send(Record { timestamp_ns, body: Body::Profile(profile.into()) })
                    .is_ok();
            }
        }
    }
}

fn unwind(
    unwinder: &mut Unwinder,
    spaces: &mut BTreeMap<Pid, (Instant, Mappings)>,
    ThreadSample { pid, sample, .. }: &mut ThreadSample,
) -> UnwoundStack {
    let view = ProcView::live(*pid).unwrap_or(ProcView::main_thread(*pid));
    let is_stale = |(read, mappings): &(Instant, Mappings)| {
        let is_known = mappings.at(sample.top.return_address).is_some();
        read.elapsed() >= if is_known { REFRESH.1 } else { REFRESH.0 }
    };
    if spaces.get(pid).is_none_or(is_stale)
        && let Ok(mappings) = Mappings::read(view)
    {
        spaces.insert(*pid, (Instant::now(), mappings));
    }
    let stack = std::mem::take(&mut sample.stack);
    let unwound =
        spaces.get(pid).map(|(_, mappings)| unwinder.unwind((view, mappings), sample.top, &stack));
    unwound.unwrap_or_default()
}

/// Counts equal samples into as many records as their frames need.
fn count(
    pid: Pid,
    start_ns: u64,
    samples: impl Iterator<Item = (ThreadSample, Vec<Frame>)>,
) -> Vec<Profile> {
    let mut profiles: Vec<Profile> = Vec::new();
    let (mut frames, mut stacks, mut bytes) = (HashMap::new(), HashMap::new(), usize::MAX);
    for (taken, native) in samples {
        if bytes > MAX_FRAME_BYTES {
            profiles.push(Profile { pid, start_ns, ..Profile::default() });
            (frames, stacks, bytes) = (HashMap::new(), HashMap::new(), 0);
        }
        let Some(profile) = profiles.last_mut() else { break };
        let mut index = |frame: Frame| {
            *frames.entry(frame).or_insert_with_key(|frame| {
                let texts = [Some(&frame.function), frame.file.as_ref(), frame.module.as_ref()];
                bytes += texts.into_iter().flatten().map(String::len).sum::<usize>();
                profile.frames.push(frame.clone());
                profile.frames.len() as u32 - 1
            })
        };
        let [python, native]: [Vec<_>; 2] =
            [taken.python, native].map(|stack| stack.into_iter().map(&mut index).collect());
        let at = *stacks.entry((taken.tid, python.clone(), native.clone())).or_insert_with(|| {
            profile.stacks.push(SampledStack {
                tid: taken.tid,
                python,
                native,
                ..Default::default()
            });
            profile.stacks.len() - 1
        });
        let stack = &mut profile.stacks[at];
        stack.thread = taken.thread.to_string();
        stack.count += 1;
        stack.cpu_ns += taken.sample.cpu_ns;
        profile.lost += taken.lost;
    }
    profiles
}
