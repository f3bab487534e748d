//! Whole disks, from `/proc/diskstats` and `/sys/block`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use observer_model::{Disk, DiskKind, Waits};
use procfs::DiskStat;

use crate::source::counter::RebasedCounters;
use crate::text;

/// The unit of `diskstats`, whatever the disk's own sector size.
const SECTOR_BYTES: u64 = 512;
const MILLISECOND_NS: u64 = 1_000_000;

/// Disks whose `queue/rotational` is meaningless, by the start of their name.
const KIND_BY_PREFIX: [(&str, DiskKind); 11] = [
    ("nbd", DiskKind::Network),
    ("rbd", DiskKind::Network),
    ("drbd", DiskKind::Network),
    ("ram", DiskKind::Memory),
    ("zram", DiskKind::Memory),
    ("pmem", DiskKind::Memory),
    ("vd", DiskKind::Virtual),
    ("xvd", DiskKind::Virtual),
    ("dm-", DiskKind::Stacked),
    ("md", DiskKind::Stacked),
    ("loop", DiskKind::Stacked),
];

/// SCSI and NVMe disks that are not what they say, by the start of `device/vendor` or `device/model`.
const KIND_BY_MAKE: [(&str, DiskKind); 7] = [
    ("QEMU", DiskKind::Virtual),
    ("VMware", DiskKind::Virtual),
    ("VBOX", DiskKind::Virtual),
    ("Virtual Disk", DiskKind::Virtual),
    ("PersistentDisk", DiskKind::Network),
    ("nvme_card-pd", DiskKind::Network),
    ("Amazon Elastic Block Store", DiskKind::Network),
];

/// Encryption on a volume on RAID on multipath is only four levels deep.
const MAX_STACK_DEPTH: usize = 8;

/// The disks by name. A partition is there as `None`.
#[derive(Default)]
pub(super) struct Disks(BTreeMap<String, Option<DiskTotals>>);

struct DiskTotals {
    kind: Option<DiskKind>,
    backing_kind: Option<DiskKind>,
    counters: RebasedCounters,
}

impl Disks {
    pub fn read(&mut self, root: &Path) -> Vec<Disk> {
        let Ok(stats) = text::try_read(root.join("proc/diskstats")) else { return Vec::new() };
        let mut before = std::mem::take(&mut self.0);
        let mut disks = Vec::new();
        for stat in stats.lines().filter_map(|line| DiskStat::from_line(line).ok()) {
            let (name, mut tracked) = before
                .remove_entry(&stat.name)
                .unwrap_or_else(|| (stat.name.clone(), DiskTotals::new(root, &stat.name)));
            if let Some(tracked) = &mut tracked {
                disks.extend(tracked.advance(&stat));
            }
            self.0.insert(name, tracked);
        }
        super::busiest(disks, |disk| disk.read_bytes.saturating_add(disk.written_bytes))
    }
}

impl DiskTotals {
    fn new(root: &Path, name: &str) -> Option<Self> {
        let directory = root.join("sys/block").join(name.replace('/', "!"));
        directory.exists().then(|| Self {
            kind: kind(&directory, name),
            backing_kind: backing_kind(&directory),
            counters: RebasedCounters::default(),
        })
    }

    fn advance(&mut self, stat: &DiskStat) -> Option<Disk> {
        let mut total = |name, reading, unit| self.counters.scaled(name, Some(reading), unit);
        let read_bytes = total("read", stat.sectors_read, SECTOR_BYTES)?;
        let written_bytes = total("written", stat.sectors_written, SECTOR_BYTES)?;
        let count = total("requests", stat.reads + stat.writes, 1)?;
        // These two are counted apart, because each wraps at 32 bits by itself.
        let read_ns = total("read_ms", stat.time_reading, MILLISECOND_NS)?;
        let write_ns = total("write_ms", stat.time_writing, MILLISECOND_NS)?;
        let total_ns = read_ns.saturating_add(write_ns);
        let busy_ns = total("busy_ms", stat.time_in_progress, MILLISECOND_NS)?;
        self.counters.any_moved().then(|| Disk {
            name: stat.name.clone(),
            kind: self.kind,
            backing_kind: self.backing_kind,
            read_bytes,
            written_bytes,
            requests: Waits { count, total_ns },
            busy_ns,
        })
    }
}

/// The kind of the whole disk that has this folder in sysfs, or of the disk that it is stacked on.
pub fn disk_kind(directory: &Path) -> Option<DiskKind> {
    backing_kind(directory).or_else(|| kind(directory, directory.file_name()?.to_str()?))
}

fn backing_kind(directory: &Path) -> Option<DiskKind> {
    let below = |directory: &Path| {
        let slaves = directory.join("slaves");
        let device = slaves.join(text::names(&slaves).first()?).canonicalize().ok()?;
        Some(if device.join("partition").exists() { device.parent()?.into() } else { device })
    };
    let stack = std::iter::successors(below(directory), |device: &PathBuf| below(device));
    let bottom = stack.take(MAX_STACK_DEPTH).last()?;
    kind(&bottom, bottom.file_name()?.to_str()?).filter(|&kind| kind != DiskKind::Stacked)
}

fn kind(directory: &Path, name: &str) -> Option<DiskKind> {
    let make = ["device/vendor", "device/model"].map(|file| text::read(directory.join(file)));
    let is_its_make = |start| make.iter().any(|text| text.starts_with(start));
    if let Some(&(_, kind)) = KIND_BY_MAKE.iter().find(|(start, _)| is_its_make(*start)) {
        return Some(kind);
    }
    if name.starts_with("nvme") {
        let transport = text::value::<String>(directory.join("device/transport"));
        let is_remote = matches!(transport.as_deref(), Some("tcp" | "rdma" | "fc"));
        return Some(if is_remote { DiskKind::Network } else { DiskKind::Nvme });
    }
    if let Some(&(_, kind)) = KIND_BY_PREFIX.iter().find(|(prefix, _)| name.starts_with(prefix)) {
        return Some(kind);
    }
    let rotational: u8 = text::value(directory.join("queue/rotational"))?;
    Some(if rotational == 0 { DiskKind::Ssd } else { DiskKind::Hdd })
}
