//! The whole machine.
//!
//! Reads `stat`, `meminfo`, `vmstat` and `pressure` under `/proc`, the disks and the network, and
//! gives [`HostSample`].

pub(super) mod disk;
mod network;

use std::path::{Path, PathBuf};
use std::time::Duration;

use observer_model::{Body, HostSample};

use self::disk::Disks;
use self::network::NetworkCounters;
use super::counter::RebasedCounters;
use super::health::SourceCondition;
use super::polling::{NextPoll, Poll, PollOutcome, PolledSource};
use super::pressure;
use crate::{clock, text};

/// The costliest of the procfs reads, and the figures are background to the job's own.
const PERIOD: Duration = Duration::from_secs(2);

pub(super) struct HostSource {
    root: PathBuf,
    counters: RebasedCounters,
    last_iowait_ticks: u64,
    disks: Disks,
    network: NetworkCounters,
}

impl HostSource {
    pub fn new(root: &Path) -> Self {
        let (counters, disks, network) = Default::default();
        Self { root: root.into(), counters, last_iowait_ticks: 0, disks, network }
    }

    fn read_cpu(&mut self, sample: &mut HostSample) {
        let stat = text::read(self.root.join("proc/stat"));
        let ticks: Vec<_> = text::numbers(text::line(&stat, "cpu").unwrap_or_default()).collect();
        let [user, nice, system, idle, iowait, irq, softirq, steal, ..] = ticks[..] else { return };
        // The kernel's iowait can step back, which is no reset.
        self.last_iowait_ticks = self.last_iowait_ticks.max(iowait);
        let mut time_ns = |name, ticks| self.counters.scaled(name, Some(ticks), clock::tick_ns());
        sample.cpu_busy_ns = time_ns("busy", user + nice + system + irq + softirq);
        sample.cpu_iowait_ns = time_ns("iowait", self.last_iowait_ticks);
        sample.cpu_steal_ns = time_ns("steal", steal);
        // Time moves between idle and iowait, so only their sum is sure to grow.
        sample.cpu_idle_ns = time_ns("idle", idle + iowait)
            .zip(sample.cpu_iowait_ns)
            .map(|(both, iowait)| both.saturating_sub(iowait));
        let cpus = stat.lines().skip(1).take_while(|line| line.starts_with("cpu"));
        sample.cpu_count = Some(cpus.count() as u32);
    }

    fn read_memory(&mut self, sample: &mut HostSample) {
        let meminfo = text::read(self.root.join("proc/meminfo"));
        let bytes = |key| text::kib_field(&meminfo, key);
        sample.memory_total_bytes = bytes("MemTotal");
        sample.memory_available_bytes = bytes("MemAvailable");
        sample.swap_total_bytes = bytes("SwapTotal");
        sample.swap_used_bytes =
            bytes("SwapTotal").zip(bytes("SwapFree")).map(|(all, free)| all.saturating_sub(free));

        let vmstat = text::read(self.root.join("proc/vmstat"));
        let mut count = |key, unit| self.counters.scaled(key, text::field(&vmstat, key), unit);
        sample.swapped_in_bytes = count("pswpin", text::page_bytes());
        sample.swapped_out_bytes = count("pswpout", text::page_bytes());
        sample.refault_bytes = count("workingset_refault_file", text::page_bytes());
        sample.reclaimed_bytes = count("pgsteal_kswapd", text::page_bytes());
        sample.oom_kills = count("oom_kill", 1);
    }
}

impl PolledSource for HostSource {
    const NAME: &'static str = "host";

    fn subject(&self) -> String {
        "/proc or /sys".into()
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let mut sample = HostSample {
            pressure: pressure::read(&self.root.join("proc/pressure"), "", &mut self.counters),
            disks: self.disks.read(&self.root),
            ..HostSample::default()
        };
        self.read_cpu(&mut sample);
        self.read_memory(&mut sample);
        self.network.read(poll, &self.root, &mut sample);
        let next = NextPoll::Tick(PERIOD.max(poll.hub.interval));
        if sample == HostSample::default() {
            return PollOutcome::new(
                SourceCondition::failed("cannot read /proc/stat or /proc/meminfo"),
                next,
            );
        }
        poll.hub.emit(Body::HostSample(Box::new(sample)));
        PollOutcome::new(SourceCondition::HEALTHY, next)
    }
}

/// The busiest, by `traffic`, of `items`.
fn busiest<T>(mut items: Vec<T>, traffic: impl Fn(&T) -> u64) -> Vec<T> {
    if items.len() > HostSample::MAX_LISTED {
        items.sort_by_key(|item| std::cmp::Reverse(traffic(item)));
        items.truncate(HostSample::MAX_LISTED);
    }
    items
}

#[cfg(test)]
mod tests {
    use observer_model::DiskKind;

    use super::super::fixture::{FakeMachine, only};
    use super::*;

    /// The sample after every counter has gone from 1000 to 1010.
    fn grown_by_ten() -> Box<HostSample> {
        let mut machine = FakeMachine::new();
        machine.write("proc/meminfo", "MemAvailable: 4 kB\nSwapTotal: 8 kB\nSwapFree: 6 kB\n");
        for (disk, rotational) in [("sda", "1"), ("sdb", "0"), ("vda", "1")] {
            machine.write(&format!("sys/block/{disk}/queue/rotational"), rotational);
        }
        let mut source = HostSource::new(machine.root());
        let mut samples = [1000, 1010].map(|n| {
            let row = format!("{n} ").repeat(16);
            machine.write("proc/stat", format!("cpu  {row}\ncpu0 {row}\ncpu1 {row}\nintr 1\n"));
            machine.write("proc/vmstat", format!("pswpin {n}\noom_kill {n}\n"));
            let averages = "avg10=0.1 avg60=0.0 avg300=0.0";
            machine.write(
                "proc/pressure/io",
                format!("some {averages} total={n}\nfull {averages} total=7\n"),
            );
            let idle = "5 ".repeat(16);
            let disks =
                format!("8 0 sda {row}\n8 1 sda1 {row}\n8 16 sdb {idle}\n254 0 vda {row}\n");
            machine.write("proc/diskstats", disks);
            machine
                .write("proc/net/dev", format!("a|\nb|\n  lo: {row}\n eth0:{row}\neth1: {idle}\n"));
            machine.write("proc/net/snmp", format!("Tcp: MaxConn RetransSegs\nTcp: -1 {n}\n"));
            let port = "sys/class/infiniband/mlx5_0/ports/1/counters";
            machine.write(&format!("{port}/port_xmit_data"), format!("{n}\n"));
            source.poll(&Poll { is_last: true, ..machine.next_second() });
            only!(HostSample, machine.take())
        });
        samples[1].remove(0)
    }

    #[test]
    fn counters_start_with_the_session_and_what_is_absent_is_none() {
        let sample = grown_by_ten();
        assert_eq!((sample.cpu_count, sample.cpu_busy_ns), (Some(2), Some(50 * clock::tick_ns())));
        assert_eq!(sample.cpu_idle_ns, Some(10 * clock::tick_ns()));
        assert_eq!((sample.swap_used_bytes, sample.oom_kills), (Some(2048), Some(10)));
        assert_eq!((sample.memory_total_bytes, sample.refault_bytes), (None, None));
        let pressure = sample.pressure.unwrap();
        assert_eq!((pressure.io_some_ns, pressure.cpu_some_ns), (Some(10_000), None));
    }

    #[test]
    fn only_whole_disks_that_worked_are_listed() {
        let disks = grown_by_ten().disks;
        let disks: Vec<_> =
            disks.iter().map(|disk| (&*disk.name, disk.kind.unwrap(), disk.read_bytes)).collect();
        assert_eq!(disks, [("sda", DiskKind::Hdd, 5120), ("vda", DiskKind::Virtual, 5120)]);
    }

    #[test]
    fn a_stacked_device_is_known_by_its_bottom_and_a_cloud_disk_by_its_make() {
        let mut machine = FakeMachine::new();
        machine.write("sys/block/nvme0n1/nvme0n1p2/partition", "2");
        machine.link("sys/block/md0/slaves/nvme0n1p2", "../../nvme0n1/nvme0n1p2");
        machine.link("sys/block/dm-0/slaves/md0", "../../md0");
        machine.write("sys/block/nvme1n1/device/model", "Amazon Elastic Block Store    \n");
        let mut source = HostSource::new(machine.root());
        let [_, samples] = [1, 2].map(|n| {
            let row = format!("{n} ").repeat(16);
            machine.write("proc/diskstats", format!("252 0 dm-0 {row}\n259 4 nvme1n1 {row}\n"));
            only!(HostSample, machine.poll(&mut source))
        });
        let kinds: Vec<_> =
            samples[0].disks.iter().map(|disk| (disk.kind, disk.backing_kind)).collect();
        let volume = (Some(DiskKind::Stacked), Some(DiskKind::Nvme));
        assert_eq!(kinds, [volume, (Some(DiskKind::Network), None)]);
    }

    #[test]
    fn network_traffic_is_in_bytes_and_leaves_out_loopback() {
        let sample = grown_by_ten();
        let ports = sample.interfaces.iter().chain(&sample.infiniband);
        let ports: Vec<_> = ports.map(|port| (&*port.name, port.sent_bytes)).collect();
        assert_eq!(ports, [("eth0", Some(10)), ("mlx5_0/1", Some(40))]);
        assert_eq!(sample.tcp_retransmits, Some(10));
    }
}
