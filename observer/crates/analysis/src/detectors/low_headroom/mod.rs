//! `low_headroom`: memory was nearly full, and did not run out.

mod on_purpose;

use observer_model::units::{bytes, percent};
use observer_model::{Allocator, gpu_name};

use super::input::{DetectorInput, ProcessView};
use crate::numbers::total;
use crate::state::capacity::CapacityHistory;
use crate::summary::{Confidence, DeviceSummary, Finding, FindingKind, Severity};

/// With less than this share left, one longer batch or one more process is enough to fail.
const LEFT_SHARE: f64 = 0.05;

pub(super) fn detect_on_device(
    input: &DetectorInput,
    device: &DeviceSummary,
    users: &[ProcessView],
) -> Option<Finding> {
    let capacity = &input.state.capacity;
    let (index, total_bytes) = (device.index, device.total_bytes?);
    let span = (
        users.iter().map(|user| user.span().0).min()?,
        users.iter().map(|user| user.end_ns()).max()?,
    );
    let used = capacity.devices.get(index)?.ceiling(span.0, span.1.saturating_add(1))?;
    let free = capacity.left_on_device(index, span.0, span.1.saturating_add(1))?;
    // What a cache holds beyond its tensors' peak is given back before anything fails.
    let cached = users.iter().flat_map(|user| {
        let here = |allocator: &&Allocator| {
            allocator.ordinal.is_some() && user.index_of(allocator.ordinal) == Some(device.index)
        };
        let allocators = user.history.allocators.values().filter(here);
        allocators.filter_map(|allocator| {
            allocator.peak_reserved_bytes?.checked_sub(allocator.peak_allocated_bytes)
        })
    });
    let left = free.saturating_add(total(cached));
    let outside = device.outside_peak_bytes.filter(|&bytes| bytes > 0);
    // An OOM has its own finding.
    let ran_out = users.iter().any(|user| user.history.ran_out_on_device().last_ns.is_some());
    if left as f64 >= LEFT_SHARE * total_bytes as f64
        || ran_out
        || outside.unwrap_or(0) < used / 2 && on_purpose::fills(device, users, capacity, span)
    {
        return None;
    }
    let (gpu, share) = (gpu_name(index), percent(1.0 - free as f64 / total_bytes as f64));
    let finding = note(format!("{gpu} was {share} full"))
        .say(format!("At its fullest, {gpu} had {} of {} left.", bytes(left), bytes(total_bytes)))
        .say(outside.map_or_else(String::new, |held| {
            format!("Processes outside this job held up to {}.", bytes(held))
        }))
        .next_step("Lower the batch size, or cap the input length.")
        .evidence("device_sample", span, format!("{} were in use at the peak", bytes(used)));
    Some(finding.metric("device", index).metric("left_bytes", left))
}

pub(super) fn detect_on_host(input: &DetectorInput) -> Vec<Finding> {
    Vec::from_iter(on_host(&input.processes, &input.state.capacity))
}

/// Against what the job could have had: what it held, and what was left beside that.
fn on_host(views: &[ProcessView], capacity: &CapacityHistory) -> Option<Finding> {
    let held = |view: &&ProcessView| view.history.resident.ceiling(0, u64::MAX);
    let largest = views.iter().max_by_key(held)?;
    let (from_ns, to_ns) = largest.span();
    let left = capacity.left_on_host(largest.process.pid, from_ns, to_ns)?;
    let alive = views.iter().filter(|view| view.end_ns() >= from_ns.midpoint(to_ns));
    let alive = alive.filter(|view| view.process.start_ns <= from_ns.midpoint(to_ns));
    let job = total(alive.filter_map(|view| held(&view)));
    let ran_out = views.iter().any(|view| view.history.host_ooms.last_ns.is_some());
    if left as f64 >= LEFT_SHARE * (job as f64 + left as f64) || ran_out {
        return None;
    }
    let finding = note(format!("Only {} of host memory was left", bytes(left)))
        .say(format!(
            "The host or the job's cgroup had as little as {} left, and the largest process, {}, held {} of anonymous memory.",
            bytes(left),
            largest.who(),
            bytes(held(&largest)?),
        ))
        .next_step("Raise the memory limit, or use fewer data loader workers and less prefetching.")
        .evidence("process_sample", largest.span(), format!("the job's peaks of anonymous memory add up to {}", bytes(job)));
    Some(finding.about(largest.process.pid, largest.process.rank).metric("left_bytes", left))
}

fn note(title: String) -> Finding {
    Finding::new(FindingKind::LowHeadroom, Severity::Info, Confidence::High, title)
}

#[cfg(test)]
mod tests {
    use observer_model::testing::python_frame;
    use observer_model::{Body, CgroupSample, DeviceSample, Pool};

    use crate::fixture::{GIB, MIB, RecordStream};
    use crate::summary::FindingKind;

    fn filled(gib: u64) -> RecordStream {
        let mut stream = RecordStream::new(true);
        stream.by_driver(Some(1), 0, gib * GIB).device_used(0, gib * GIB);
        stream
    }

    #[test]
    fn a_gpu_with_under_a_twentieth_left_has_little_headroom() {
        assert_eq!(filled(78).finding(FindingKind::LowHeadroom).metrics["left_bytes"], 2 * GIB);
        assert_eq!(filled(75).findings(FindingKind::LowHeadroom), []);
    }

    #[test]
    fn an_idle_cache_is_headroom_and_a_neighbours_gpu_is_not_ours() {
        assert_eq!(
            filled(78).allocator(1, 40 * GIB, 77 * GIB).findings(FindingKind::LowHeadroom),
            []
        );
        assert_eq!(filled(1).device_used(1, 80 * GIB).findings(FindingKind::LowHeadroom), []);
    }

    #[test]
    fn a_job_at_its_cgroups_limit_has_little_headroom() {
        let findings = |limit| {
            let (anonymous_bytes, memory_limit_bytes) = (Some(8 * GIB), Some(limit));
            let sample = CgroupSample { anonymous_bytes, memory_limit_bytes, ..Default::default() };
            let mut stream = RecordStream::new(true);
            stream.resident(1, 8 * GIB).add(Body::CgroupSample(sample.into())).wait_seconds(1);
            stream.exit(1, 0).findings(FindingKind::LowHeadroom)
        };
        assert_eq!(findings(8 * GIB + 100 * MIB)[0].metrics["left_bytes"], 100 * MIB);
        assert_eq!(findings(10 * GIB), []);
    }

    #[test]
    fn what_the_driver_reserves_is_not_left() {
        let [used_bytes, free_bytes, total_bytes] =
            [77_200, 3880, 81_559].map(|mib| Some(mib * MIB));
        let sample = DeviceSample { used_bytes, free_bytes, total_bytes, ..Default::default() };
        let finding =
            filled(1).add(Body::DeviceSample(sample.into())).finding(FindingKind::LowHeadroom);
        assert_eq!(finding.metrics["left_bytes"], 3880 * MIB);
    }

    #[test]
    fn an_engine_fills_its_gpu_on_purpose() {
        let notes =
            |command| filled(78).process(1, command).findings(FindingKind::LowHeadroom).len();
        for engine in ["/bin/python3 /bin/vllm serve m", "python -m sglang.launch_server"] {
            assert_eq!(notes(engine), 0, "{engine}");
        }
        assert_eq!(notes("/envs/vllm/bin/python train.py"), 1);
        let cache = python_frame("/lib/site-packages/vllm/v1/worker/gpu_model_runner.py", 1, "f");
        assert_eq!(
            filled(78).site(1, Pool::Tensors, cache, 70).findings(FindingKind::LowHeadroom),
            []
        );
    }

    #[test]
    fn a_job_whose_need_never_changes_is_in_no_danger() {
        let notes = |activations: u64| {
            let mut stream = filled(78);
            stream.during(0..20, |stream, seconds| {
                let tick = (seconds * 10.0).round() as u64;
                stream.allocator(1, 77 * GIB - tick % 2 * activations, 77 * GIB).launches(1, tick);
                stream.allocator(1, 77 * GIB, 77 * GIB);
            });
            stream.findings(FindingKind::LowHeadroom).len()
        };
        assert_eq!([notes(200 * MIB), notes(20 * GIB)], [0, 1]);
    }
}
