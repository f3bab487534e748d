//! A trace in Perfetto's own format: counters for the signals, and slices for phases, gaps and
//! findings. The field numbers are those of `perfetto_trace.proto`.

use std::collections::BTreeMap;
use std::io::{
    Write, {self},
};

use observer_analysis::Summary;
use observer_analysis::timeline::{Chart, Owner, Unit};
use prost::Message;

use crate::text::printable;

const BEGIN: i32 = 1;
const END: i32 = 2;
const INSTANT: i32 = 3;
const COUNTER: i32 = 4;
const UNIT_BYTES: i32 = 3;

#[derive(Message)]
struct Trace {
    #[prost(message, optional, tag = "1")]
    packet: Option<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    sequence: u32,
    #[prost(message, optional, tag = "11")]
    event: Option<Event>,
    #[prost(message, optional, tag = "60")]
    track: Option<Descriptor>,
}

#[derive(Message)]
struct Descriptor {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, optional, tag = "5")]
    parent: Option<u64>,
    #[prost(message, optional, tag = "8")]
    counter: Option<Counter>,
}

#[derive(Message)]
struct Counter {
    #[prost(int32, optional, tag = "3")]
    unit: Option<i32>,
    #[prost(string, optional, tag = "6")]
    unit_name: Option<String>,
}

#[derive(Message)]
struct Event {
    #[prost(message, repeated, tag = "4")]
    annotations: Vec<Annotation>,
    #[prost(int32, tag = "9")]
    kind: i32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, optional, tag = "23")]
    name: Option<String>,
    #[prost(double, optional, tag = "44")]
    value: Option<f64>,
}

#[derive(Message)]
struct Annotation {
    #[prost(string, tag = "6")]
    value: String,
    #[prost(string, tag = "10")]
    name: String,
}

/// A track, with the ends of the slices that are open on it.
type Lane = (u64, Vec<u64>);

struct Writer<W> {
    out: W,
    tracks: u64,
    groups: BTreeMap<String, u64>,
    /// The tracks of each group of slices.
    lanes: BTreeMap<(String, &'static str), Vec<Lane>>,
}

pub fn write(summary: &Summary, chart: &Chart, out: impl Write) -> io::Result<()> {
    let mut trace = Writer { out, tracks: 0, groups: BTreeMap::new(), lanes: BTreeMap::new() };
    let group = |rank: Option<u32>| rank.map_or("job".into(), |rank| format!("rank {rank}"));

    let mut findings: Vec<_> =
        summary.findings.iter().filter_map(|it| Some((it.span()?, it))).collect();
    findings.sort_by_key(|it| it.0);
    for (span, finding) in findings {
        let notes = [
            ("message", &*finding.message),
            ("next step", &finding.next_step),
            ("kind", finding.kind),
        ];
        trace.slice(("job".into(), "Findings"), span, &finding.title, &notes)?;
    }
    for band in &chart.bands {
        let mut phases = summary.hosts().flat_map(|it| it.phases.iter().flatten());
        let phase = phases.find(|it| it.name == band.name && it.rank == band.rank);
        let (limit, why) = phase.map(|it| (it.limit.to_string(), &*it.why)).unwrap_or_default();
        let notes = [("limit", &*limit), ("why", why)];
        trace.slice(
            (group(band.rank), "Phases"),
            (band.start_ns, band.end_ns),
            &band.name,
            &notes,
        )?;
    }
    for gap in &chart.gaps {
        let span = (gap.start_ns, gap.end_ns);
        trace.slice(
            ("job".into(), "Not measured"),
            span,
            &gap.signal,
            &[("reason", &gap.reason)],
        )?;
    }

    let has_hosts = !summary.other_hosts.is_empty();
    for track in &chart.tracks {
        let host =
            track.host.as_ref().filter(|_| has_hosts && !matches!(track.owner, Owner::Rank(_)));
        let whose = track.whose() + &host.map(|it| format!(" on {it}")).unwrap_or_default();
        let panel = track.signal.panel();
        let counter = match panel.unit() {
            Unit::Bytes => Counter { unit: Some(UNIT_BYTES), unit_name: None },
            unit => Counter {
                unit: None,
                unit_name: serde_json::json!(unit).as_str().map(|it| it.replace('_', " ")),
            },
        };
        let uuid = trace.track(
            &whose,
            &format!("{}: {}", panel.title(), track.signal.label()),
            Some(counter),
        )?;
        let mut last = None;
        for (column, cell) in track.cells.iter().enumerate() {
            let value = cell.known().map(|it| it.high);
            if value.is_some() && value != std::mem::replace(&mut last, value) {
                trace.event(
                    chart.time_ns(column),
                    Event { kind: COUNTER, track: uuid, value, ..Event::default() },
                )?;
            }
        }
    }
    trace.out.flush()
}

impl<W: Write> Writer<W> {
    /// Traces that are joined are one trace, so each packet is written as one.
    fn packet(&mut self, packet: Packet) -> io::Result<()> {
        self.out
            .write_all(&Trace { packet: Some(Packet { sequence: 1, ..packet }) }.encode_to_vec())
    }

    fn event(&mut self, at_ns: u64, event: Event) -> io::Result<()> {
        self.packet(Packet { timestamp: Some(at_ns), event: Some(event), ..Packet::default() })
    }

    fn describe(
        &mut self,
        name: &str,
        parent: Option<u64>,
        counter: Option<Counter>,
    ) -> io::Result<u64> {
        self.tracks += 1;
        let track = Descriptor { uuid: self.tracks, name: printable(name), parent, counter };
        self.packet(Packet { track: Some(track), ..Packet::default() }).map(|()| self.tracks)
    }

    fn track(&mut self, group: &str, name: &str, counter: Option<Counter>) -> io::Result<u64> {
        if !self.groups.contains_key(group) {
            let uuid = self.describe(group, None, None)?;
            self.groups.insert(group.into(), uuid);
        }
        self.describe(name, Some(self.groups[group]), counter)
    }

    /// Slices come by their start. Those on one track must nest, so one that does not gets another.
    fn slice(
        &mut self,
        key: (String, &'static str),
        (start_ns, end_ns): (u64, u64),
        name: &str,
        notes: &[(&str, &str)],
    ) -> io::Result<()> {
        let mut lanes = self.lanes.remove(&key).unwrap_or_default();
        lanes.iter_mut().for_each(|(_, open)| open.retain(|&it| it > start_ns));
        let fitting = lanes.iter().position(|(_, open)| open.last().is_none_or(|&it| end_ns <= it));
        if fitting.is_none() {
            lanes.push((self.track(&key.0, key.1, None)?, Vec::new()));
        }
        let at = fitting.unwrap_or(lanes.len() - 1);
        lanes[at].1.push(end_ns);
        let track = lanes[at].0;
        self.lanes.insert(key, lanes);

        let notes = notes.iter().filter(|it| !it.1.is_empty());
        let annotations =
            notes.map(|it| Annotation { name: it.0.into(), value: printable(it.1) }).collect();
        let kind = if start_ns < end_ns { BEGIN } else { INSTANT };
        self.event(
            start_ns,
            Event { annotations, kind, track, name: Some(printable(name)), value: None },
        )?;
        match kind {
            BEGIN => self.event(end_ns, Event { kind: END, track, ..Event::default() }),
            _ => Ok(()),
        }
    }
}
