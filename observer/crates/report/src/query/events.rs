//! Single records as rows.

use std::collections::HashMap;

use observer_analysis::TimeWindow;
use observer_model::{Body, Pid, Record};
use serde_json::{Value, json};

use super::is_among;
use crate::shorten::shortened;
use crate::table::in_words;

pub const KEYS: [&str; 7] =
    ["session_id", "timestamp_ns", "elapsed_ns", "kind", "pid", "rank", "data"];
/// Past this many processes with a rank, those that have exited are forgotten.
const MAX_RANKED: usize = 65_536;
const DATA_COLUMNS: usize = 400;

/// Picks the records of one session that match a query, and makes rows of them.
pub struct EventFilter<'a> {
    session_id: &'a str,
    window: TimeWindow,
    ranks: &'a [u32],
    kinds: &'a [String],
    start_ns: Option<u64>,
    rank_of: HashMap<Pid, u32>,
}

impl<'a> EventFilter<'a> {
    pub fn new(
        session_id: &'a str,
        window: TimeWindow,
        ranks: &'a [u32],
        kinds: &'a [String],
    ) -> Self {
        Self { session_id, window, ranks, kinds, start_ns: None, rank_of: HashMap::new() }
    }

    pub fn row(&mut self, record: &Record) -> Option<Vec<Value>> {
        let (at_ns, kind) = (record.timestamp_ns, record.body.kind());
        let start_ns = *self.start_ns.get_or_insert(at_ns);
        let rank = self.rank(&record.body);
        let (since_ns, until_ns) = self.window.bounds(start_ns);
        let is_wanted = (since_ns..=until_ns).contains(&at_ns)
            && is_among(self.ranks, rank)
            && (self.kinds.is_empty() || self.kinds.iter().any(|wanted| wanted == kind));
        is_wanted.then(|| {
            let mut data = json!(record.body);
            if let Some(keys) = data.as_object_mut() {
                keys.retain(|key, _| key != "type" && key != "pid");
            }
            let (id, elapsed_ns) = (self.session_id, at_ns.saturating_sub(start_ns));
            vec![
                id.into(),
                at_ns.into(),
                elapsed_ns.into(),
                kind.into(),
                json!(record.body.pid()),
                rank.into(),
                data,
            ]
        })
    }

    fn rank(&mut self, body: &Body) -> Option<u32> {
        let new_rank = match body {
            Body::Phase(phase) => return phase.rank,
            Body::Progress(progress) => return progress.rank,
            Body::Process(process) => Some(process.rank.map(|info| info.rank)),
            Body::Collectives(totals) => totals.seat.map(|info| Some(info.rank)),
            Body::Exit(exit) if self.rank_of.len() >= MAX_RANKED => {
                return self.rank_of.remove(&exit.pid);
            }
            _ => None,
        };
        let pid = body.pid()?;
        match new_rank {
            // A communicator may hold only part of the job.
            Some(Some(_))
                if matches!(body, Body::Collectives(_)) && self.rank_of.contains_key(&pid) => {}
            Some(Some(rank)) if self.rank_of.len() < 2 * MAX_RANKED => {
                _ = self.rank_of.insert(pid, rank)
            }
            Some(_) => _ = self.rank_of.remove(&pid),
            None => {}
        }
        self.rank_of.get(&pid).copied()
    }
}

pub fn heading() -> String {
    columns(["SESSION", "ELAPSED", "KIND", "PID", "RANK", "DATA"].map(String::from))
}

/// Widths are fixed, so that no row waits for the last.
pub fn line(row: &[Value]) -> String {
    let cell = |at: usize| in_words(KEYS[at], &row[at]);
    let mut facts = Vec::new();
    flatten("", &row[6], &mut facts);
    let seconds = format!("{:.3} s", row[2].as_f64().unwrap_or(0.0) / 1e9);
    columns([
        cell(0),
        seconds,
        cell(3),
        cell(4),
        cell(5),
        shortened(&facts.join(", "), DATA_COLUMNS),
    ])
}

fn columns([session, elapsed, kind, pid, rank, data]: [String; 6]) -> String {
    format!("{session:8}  {elapsed:>12}  {kind:14}  {pid:>7}  {rank:>4}  {data}")
}

/// Leaves out what is null or empty.
fn flatten(path: &str, value: &Value, facts: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::Array(list) if list.is_empty() => {}
        Value::Array(list) if list[0].is_object() => facts.push(format!("{path} [{}]", list.len())),
        Value::Object(keys) => {
            for (key, value) in keys {
                let key = observer_model::text::printable(key);
                flatten(&if path.is_empty() { key } else { format!("{path}.{key}") }, value, facts);
            }
        }
        _ => {
            let name = ["_bytes", "_ns"]
                .iter()
                .find_map(|suffix| path.strip_suffix(suffix))
                .unwrap_or(path);
            facts.push(format!(
                "{name} {}",
                in_words(path.rsplit('.').next().unwrap_or(path), value)
            ));
        }
    }
}
