//! `low_headroom`: memory was nearly full, and did not run out.

use crate::analysis::room::Room;
use crate::analysis::subject::Subject;
use crate::analysis::summary::Device;
use crate::analysis::{Confidence, Finding, Severity, total};
use crate::record::Allocator;
use crate::units::{bytes, percent};

/// With less than this share left, one longer batch or one more process is enough to fail.
const LEFT_SHARE: f64 = 0.05;

pub(super) fn on_device(device: &Device, users: &[Subject], room: &Room) -> Option<Finding> {
    let (capacity, peak) = (device.total_bytes?, device.peak_bytes?);
    let span =
        (users.iter().map(|it| it.span().0).min()?, users.iter().map(|it| it.end_ns()).max()?);
    let used = room.devices.get(device.index)?.ceiling(span.0, span.1.saturating_add(1))?.min(peak);
    // What a cache holds beyond its tensors' peak is given back before anything fails.
    let cached = users.iter().flat_map(|user| {
        let here = |it: &&Allocator| {
            it.ordinal.is_some() && user.index_of(it.ordinal) == Some(device.index)
        };
        let allocators = user.history.allocators.values().filter(here);
        allocators.filter_map(|it| it.peak_reserved_bytes?.checked_sub(it.peak_allocated_bytes))
    });
    let left = capacity.saturating_sub(used).saturating_add(total(cached));
    // TensorFlow and JAX take nearly all of it on purpose, and an OOM has its own finding.
    let says_nothing = |user: &Subject| {
        user.history.opaque_pools().is_some() || user.history.ran_out_on_device().last_ns.is_some()
    };
    if left as f64 >= LEFT_SHARE * capacity as f64 || users.iter().any(says_nothing) {
        return None;
    }
    let (index, share) = (device.index, percent(used as f64 / capacity as f64));
    let outside = device.outside_peak_bytes.filter(|&bytes| bytes > 0);
    let finding = note(format!("GPU {index} was {share} full"))
        .say(format!(
            "At its fullest, GPU {index} had {} of {} left.",
            bytes(left),
            bytes(capacity)
        ))
        .say(outside.map_or_else(String::new, |held| {
            format!("Processes outside this job held up to {}.", bytes(held))
        }))
        .next_step(
            "Unless the job fills it on purpose, lower the batch size or cap the input length.",
        )
        .evidence("device_sample", span, format!("{} were in use at the peak", bytes(used)));
    Some(finding.metric("device", index).metric("left_bytes", left))
}

/// Against what the job could have had: what it held, and what was left beside that.
pub(super) fn on_host(subjects: &[Subject], room: &Room) -> Option<Finding> {
    let held = |it: &&Subject| it.history.resident.ceiling(0, u64::MAX);
    let largest = subjects.iter().max_by_key(held)?;
    let (from_ns, to_ns) = largest.span();
    let left = room.left_on_host(largest.process.pid, from_ns, to_ns)?;
    let alive = subjects.iter().filter(|it| it.end_ns() >= from_ns.midpoint(to_ns));
    let alive = alive.filter(|it| it.process.start_ns <= from_ns.midpoint(to_ns));
    let job = total(alive.filter_map(|it| held(&it)));
    let ran_out = subjects.iter().any(|it| it.history.host_ooms.last_ns.is_some());
    if left as f64 >= LEFT_SHARE * (job as f64 + left as f64) || ran_out {
        return None;
    }
    let finding = note(format!("Only {} of host memory was left", bytes(left)))
        .say(format!(
            "The host or the job's cgroup had as little as {} left, and the largest process, {}, held {}.",
            bytes(left),
            largest.who(),
            bytes(held(&largest)?),
        ))
        .next_step("Raise the memory limit, or use fewer data loader workers and less prefetching.")
        .evidence("process_sample", largest.span(), format!("the job's peaks add up to {}", bytes(job)));
    Some(finding.about(largest.process.pid, largest.process.rank).metric("left_bytes", left))
}

fn note(title: String) -> Finding {
    Finding::new("low_headroom", Severity::Info, Confidence::High, title)
}

#[cfg(test)]
mod tests {
    use crate::analysis::fixture::{GIB, MIB, Stream};
    use crate::record::{Body, CgroupSample};

    fn filled(gib: u64) -> Stream {
        let mut stream = Stream::new(true);
        stream.by_driver(Some(1), 0, gib * GIB).device_used(0, gib * GIB);
        stream
    }

    #[test]
    fn a_gpu_with_under_a_twentieth_left_has_little_headroom() {
        assert_eq!(filled(78).finding("low_headroom").metrics["left_bytes"], 2 * GIB);
        assert_eq!(filled(75).findings("low_headroom"), []);
    }

    #[test]
    fn an_idle_cache_is_headroom_and_a_neighbours_gpu_is_not_ours() {
        assert_eq!(filled(78).allocator(1, 40 * GIB, 77 * GIB).findings("low_headroom"), []);
        assert_eq!(filled(1).device_used(1, 80 * GIB).findings("low_headroom"), []);
    }

    #[test]
    fn a_job_at_its_cgroups_limit_has_little_headroom() {
        let findings = |limit| {
            let (anonymous_bytes, memory_limit_bytes) = (Some(8 * GIB), Some(limit));
            let sample = CgroupSample { anonymous_bytes, memory_limit_bytes, ..Default::default() };
            let mut stream = Stream::new(true);
            stream.resident(1, 8 * GIB).add(Body::CgroupSample(sample.into())).wait_seconds(1);
            stream.exit(1, 0).findings("low_headroom")
        };
        assert_eq!(findings(8 * GIB + 100 * MIB)[0].metrics["left_bytes"], 100 * MIB);
        assert_eq!(findings(10 * GIB), []);
    }
}
