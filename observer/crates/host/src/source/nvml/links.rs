//! PCIe and NVLink: their state, traffic and errors.

use std::collections::BTreeMap;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::PcieUtilCounter;
use nvml_wrapper::sys_exports::field_id::*;
use observer_model::DeviceDetail;

use super::calls::NvmlCalls;
use super::raw;
use super::raw::NvmlField;
use crate::source::counter::RebasedCounter;
use crate::text;
use crate::text::KIB;

/// The scope that sums a traffic counter over all links.
const ALL_LINKS: u32 = u32::MAX;

/// `NVML_NVLINK_MAX_LINKS`.
const MAX_NVLINKS: u32 = 36;

const PCIE_ERRORS: [u32; 3] = [
    NVML_FI_DEV_PCIE_COUNT_CORRECTABLE_ERRORS,
    NVML_FI_DEV_PCIE_COUNT_NON_FATAL_ERROR,
    NVML_FI_DEV_PCIE_COUNT_FATAL_ERROR,
];

/// Each generation of NVLink has its own counters. `true` where they are kept link by link.
const NVLINK_ERRORS: [(&[u32], bool); 3] = [
    (
        &[
            NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
        ],
        false,
    ),
    (
        &[
            NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
            NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
            NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
        ],
        true,
    ),
    (&[NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS], true),
];

#[derive(Default)]
pub(super) struct LinkCounters {
    replays: RebasedCounter,
    fields: BTreeMap<NvmlField, RebasedCounter>,
}

impl LinkCounters {
    pub fn read_pcie(&mut self, calls: &mut NvmlCalls, device: &Device, detail: &mut DeviceDetail) {
        detail.pcie_generation = calls.ask("PCIe generation", device.current_pcie_link_gen());
        detail.max_pcie_generation = calls.ask("top PCIe generation", device.max_pcie_link_gen());
        detail.pcie_width = calls.ask("PCIe width", device.current_pcie_link_width());
        detail.max_pcie_width = calls.ask("top PCIe width", device.max_pcie_link_width());
        let replays = calls.ask("PCIe replays", device.pcie_replay_counter());
        detail.pcie_replays = self.replays.advance(replays.map(u64::from));
        detail.pcie_errors = self.total(calls, device, &PCIE_ERRORS.map(NvmlField::of));
    }

    pub fn read_nvlinks(
        &mut self,
        calls: &mut NvmlCalls,
        device: &Device,
        detail: &mut DeviceDetail,
    ) {
        let count = raw::field(device, NVML_FI_DEV_NVLINK_LINK_COUNT);
        let count = calls.ask("NVLink count", count).and_then(|count| u32::try_from(count).ok());
        let links = 0..count.unwrap_or(MAX_NVLINKS).min(MAX_NVLINKS);
        let state = |link| calls.ask("NVLink state", device.link_wrapper_for(link).is_active());
        let states: Vec<_> = links.map_while(state).collect();
        let known = Some(states.len() as u32).filter(|&known| known > 0);
        detail.nvlinks = count.or(known);
        // A link whose state is unknown must not pass for one that is down.
        let active = states.iter().filter(|&&is_active| is_active).count() as u32;
        detail.active_nvlinks = known.filter(|_| known == detail.nvlinks).map(|_| active);

        let links = detail.nvlinks.unwrap_or(0).min(MAX_NVLINKS);
        let mut ways = NVLINK_ERRORS.iter().filter(|_| links > 0);
        detail.nvlink_errors = ways.find_map(|&(ids, is_by_link)| {
            let scopes = 0..if is_by_link { links } else { 1 };
            let fields =
                scopes.flat_map(|scope| ids.iter().map(move |&id| NvmlField { id, scope }));
            self.total(calls, device, &Vec::from_iter(fields))
        });
    }

    pub fn read_nvlink_traffic(
        &mut self,
        calls: &mut NvmlCalls,
        device: &Device,
        detail: &mut DeviceDetail,
    ) {
        let mut bytes = |id| {
            let kib = self.total(calls, device, &[NvmlField { id, scope: ALL_LINKS }])?;
            Some(kib.saturating_mul(KIB))
        };
        detail.nvlink_sent_bytes = bytes(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX);
        detail.nvlink_received_bytes = bytes(NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX);
    }

    /// The sum of some counters, if any answers. One that does not keeps its count so far.
    fn total(
        &mut self,
        calls: &mut NvmlCalls,
        device: &Device,
        fields: &[NvmlField],
    ) -> Option<u64> {
        let readings = calls.ask("link counters", raw::fields(device, fields))?;
        let mut has_any = false;
        let totals = fields.iter().zip(readings).map(|(&field, reading)| {
            let counter = self.fields.entry(field).or_default();
            has_any |= counter.advance(reading.ok()).is_some();
            Some(counter.total())
        });
        text::sum(totals).filter(|_| has_any)
    }
}

/// For a GPU without GPM. Each of the two calls watches the bus for 20 ms.
pub(super) fn read_pcie_traffic(calls: &mut NvmlCalls, device: &Device, detail: &mut DeviceDetail) {
    let mut rate =
        |way| Some(u64::from(calls.ask("PCIe traffic", device.pcie_throughput(way))?) * KIB);
    detail.pcie_sent_bytes_per_second = rate(PcieUtilCounter::Send);
    detail.pcie_received_bytes_per_second = rate(PcieUtilCounter::Receive);
}
