//! The smaller findings about memory, one to a file. They cost room or time, and stop no job.

mod cache;
mod churn;
mod headroom;
mod host_copy;
mod on_purpose;
mod peak;
mod residue;
mod uneven;

pub(super) use self::churn::AllocationKinds;
use super::room::CapacityHistory;
use super::subject::ProcessView;
use super::{Finding, Summary};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

pub(super) fn findings(
    summary: &Summary,
    subjects: &[ProcessView],
    room: &CapacityHistory,
    kinds: &AllocationKinds,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for device in &summary.devices {
        let uses = |subject: &&ProcessView| {
            subject.process.gpu.devices.iter().any(|it| it.index == Some(device.index))
        };
        let users: Vec<_> = subjects.iter().filter(uses).copied().collect();
        findings.extend(headroom::on_device(device, &users, room));
        findings.extend(residue::finding(device.index, &users, room));
    }
    findings.extend(headroom::on_host(subjects, room));
    findings.extend(uneven::finding(subjects));
    for subject in subjects {
        findings.extend(peak::finding(subject));
        findings.extend(cache::finding(subject));
        findings.extend(host_copy::finding(subject));
        findings.extend(churn::finding(subject, kinds));
    }
    findings
}
