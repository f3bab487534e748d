//! Interfaces and TCP from `/proc/net`, and ports from `/sys/class/infiniband`.

use std::collections::BTreeMap;
use std::path::Path;

use observer_model::{HostSample, Port};

use crate::source::counter::RebasedCounters;
use crate::source::pace::CostlyRead;
use crate::source::polling::Poll;
use crate::text;

/// InfiniBand counts data in words of this size.
const WORD_BYTES: u64 = 4;

#[derive(Default)]
pub(super) struct NetworkCounters {
    interfaces: BTreeMap<String, RebasedCounters>,
    tcp: RebasedCounters,
    ports: BTreeMap<String, RebasedCounters>,
    /// Each counter of a port is a command to its firmware.
    port_reads: CostlyRead,
    last_ports: Vec<Port>,
}

impl NetworkCounters {
    pub fn read(&mut self, poll: &Poll, root: &Path, sample: &mut HostSample) {
        sample.interfaces = self.read_interfaces(root).unwrap_or_default();

        let snmp = text::read(root.join("proc/net/snmp"));
        let mut rows = snmp.lines().filter(|line| line.starts_with("Tcp:"));
        let (names, values) = (rows.next().unwrap_or_default(), rows.next().unwrap_or_default());
        let mut tcp = |key| {
            let column = names.split(' ').zip(values.split(' ')).find(|&(name, _)| name == key);
            self.tcp.advance(key, column.and_then(|(_, value)| value.parse().ok()))
        };
        sample.tcp_sent_segments = tcp("OutSegs");
        sample.tcp_retransmits = tcp("RetransSegs");

        if let Some(ports) = self.port_reads.run(poll, || read_ports(root, &mut self.ports)) {
            self.last_ports = ports;
        }
        sample.infiniband = self.last_ports.clone();
    }

    fn read_interfaces(&mut self, root: &Path) -> Option<Vec<Port>> {
        let table = text::try_read(root.join("proc/net/dev")).ok()?;
        let mut before = std::mem::take(&mut self.interfaces);
        let mut interfaces = Vec::new();
        for (name, figures) in table.lines().filter_map(|line| line.rsplit_once(':')) {
            let name = name.trim();
            if name == "lo" {
                continue;
            }
            let figures: Vec<_> = text::numbers(figures).collect();
            let column = |index: usize| figures.get(index).copied();
            let mut counters = before.remove(name).unwrap_or_default();
            let interface = Port {
                name: text::replace_controls(name),
                received_bytes: counters.advance("received", column(0)),
                sent_bytes: counters.advance("sent", column(8)),
                errors: counters.advance("errors", text::sum([column(2), column(10)])),
                dropped_packets: counters.advance("dropped", text::sum([column(3), column(11)])),
                ..Port::default()
            };
            interfaces.extend(counters.any_moved().then_some(interface));
            self.interfaces.insert(name.into(), counters);
        }
        Some(super::busiest(interfaces, traffic))
    }
}

fn read_ports(root: &Path, known: &mut BTreeMap<String, RebasedCounters>) -> Vec<Port> {
    let adapters = root.join("sys/class/infiniband");
    let mut before = std::mem::take(known);
    let mut ports = Vec::new();
    for adapter in text::names(&adapters) {
        for number in text::numbered(adapters.join(&adapter).join("ports"), "") {
            let name = format!("{adapter}/{number}");
            let directory = adapters.join(format!("{adapter}/ports/{number}/counters"));
            let mut counters = before.remove(&name).unwrap_or_default();
            let mut total =
                |file, unit| counters.scaled(file, text::value(directory.join(file)), unit);
            let port = Port {
                name: name.clone(),
                received_bytes: total("port_rcv_data", WORD_BYTES),
                sent_bytes: total("port_xmit_data", WORD_BYTES),
                errors: text::sum([total("port_rcv_errors", 1), total("symbol_error", 1)]),
                dropped_packets: total("port_xmit_discards", 1),
                link_downs: total("link_downed", 1),
                send_wait_ticks: total("port_xmit_wait", 1),
            };
            ports.extend(counters.any_moved().then_some(port));
            known.insert(name, counters);
        }
    }
    super::busiest(ports, traffic)
}

fn traffic(port: &Port) -> u64 {
    text::sum([port.received_bytes, port.sent_bytes]).unwrap_or(0)
}
