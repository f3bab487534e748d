//! How long it takes a leak to fill the memory that is left.

use super::rise::FloorRise;
use super::{DetectedLeak, LeakLayer};
use crate::detectors::input::ProcessView;
use crate::state::capacity::CapacityHistory;

/// From the last peaks and not from the floor, since it is a peak that fails.
pub(super) fn seconds_until_full(
    view: &ProcessView,
    capacity: &CapacityHistory,
    leak: &DetectedLeak,
) -> Option<f64> {
    let FloorRise { since_ns, until_ns, bytes_per_second, .. } = leak.rise;
    let lately_ns = until_ns - (until_ns - since_ns) / 5;
    if !leak.layer.is_on_device() {
        let rate = leak.resident.map_or(0.0, |rise| rise.bytes_per_second).max(bytes_per_second);
        return Some(capacity.left_on_host(view.process.pid, lately_ns, until_ns)? as f64 / rate);
    }
    let on_device = |&(index, rate): &(Option<u32>, f64)| {
        let only = || if let [only] = &view.summary.devices[..] { Some(only.index) } else { None };
        let index = index.or_else(only)?;
        let free = capacity.left_on_device(index, lately_ns, until_ns)?;
        let spare = match leak.layer {
            LeakLayer::Tensors => spare_in_cache(view, index, lately_ns, until_ns).unwrap_or(0),
            _ => 0,
        };
        Some((free as f64 + spare as f64) / rate)
    };
    leak.devices.iter().filter_map(on_device).reduce(f64::min)
}

fn spare_in_cache(view: &ProcessView, index: u32, from_ns: u64, to_ns: u64) -> Option<u64> {
    let ProcessView { history, .. } = view;
    let (ordinal, reserved) = history
        .reserved
        .iter()
        .find(|device_curve| view.index_of(device_curve.0) == Some(index))?;
    let allocated = history.tensors.get(ordinal)?.ceiling(from_ns, to_ns)?;
    reserved.ceiling(from_ns, to_ns)?.checked_sub(allocated)
}
