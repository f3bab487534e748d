//! A dashboard's file, and the queries that Grafana would send for it.

use std::collections::BTreeMap;
use std::fs;

use regex::{Captures, Regex};
use serde_json::Value;

use super::prometheus::{Prometheus, SeriesRow};
use super::shipped;
use crate::harness::{files_under, list};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub struct Dashboard {
    pub name: String,
    pub json: Value,
}

impl Dashboard {
    pub fn named(name: &str) -> Self {
        let text = fs::read_to_string(shipped(&format!("grafana/{name}.json"))).unwrap();
        Self { name: name.into(), json: serde_json::from_str(&text).unwrap() }
    }

    pub fn all() -> Vec<Self> {
        let files = files_under(shipped("grafana"));
        files.iter().map(|path| Self::named(path.file_stem().unwrap().to_str().unwrap())).collect()
    }

    /// Without the rows, which are only headings.
    pub fn panels(&self) -> impl Iterator<Item = &Value> {
        let panels = list(&self.json["panels"]).iter();
        panels
            .flat_map(|panel| match &panel["panels"] {
                Value::Array(collapsed) => collapsed,
                _ => std::slice::from_ref(panel),
            })
            .filter(|panel| panel["type"] != "row")
    }

    pub fn variables(&self) -> &[Value] {
        list(&self.json["templating"]["list"])
    }
}

/// A time range, in Unix seconds, and the server that has it.
#[derive(Clone, Copy)]
pub struct QueryRange<'a> {
    pub prometheus: &'a Prometheus,
    pub start: f64,
    pub end: f64,
}

/// A dashboard that is open.
pub struct DashboardView<'a> {
    range: QueryRange<'a>,
    pub dashboard: Dashboard,
    /// What each variable offers.
    pub choices: BTreeMap<String, Vec<String>>,
    values: BTreeMap<String, String>,
}

impl<'a> QueryRange<'a> {
    /// A variable that is not `chosen` is "All" if it can be, and else its first choice.
    pub fn open(self, name: &str, chosen: &[(&str, &str)]) -> DashboardView<'a> {
        let seconds = (self.end - self.start).ceil();
        let built_in = [
            ("__range", format!("{seconds}s")),
            ("__range_s", seconds.to_string()),
            // Grafana's least is four scrapes. This leaves room for some that a slow machine misses.
            ("__rate_interval", "10s".into()),
        ];
        let mut view = DashboardView {
            range: self,
            dashboard: Dashboard::named(name),
            choices: BTreeMap::new(),
            values: built_in.map(|(name, value)| (name.into(), value)).into(),
        };
        for variable in view.dashboard.variables().to_vec() {
            let (name, query) = (text(&variable["name"]), text(&variable["query"]));
            let mut choices = match text(&variable["type"]) {
                "query" => view.ask(&view.fill(query), &variable["regex"]),
                "custom" => query.split(',').map(String::from).collect(),
                _ => continue,
            };
            assert!(!choices.is_empty(), "{}: ${name} offers nothing", view.dashboard.name);
            // Grafana's even orders are the descending ones.
            if variable["sort"].as_u64().is_some_and(|order| order % 2 == 0) {
                choices.reverse();
            }
            let value = match chosen.iter().find(|choice| choice.0 == name) {
                Some((_, value)) => {
                    assert!(
                        choices.iter().any(|choice| choice == value),
                        "no {value} in {choices:?}"
                    );
                    value.to_string()
                }
                None if variable["allValue"].is_string() => text(&variable["allValue"]).into(),
                None if variable["includeAll"] == true => format!("({})", choices.join("|")),
                None => choices[0].clone(),
            };
            view.values.insert(name.into(), value);
            view.choices.insert(name.into(), choices);
        }
        view
    }
}

impl DashboardView<'_> {
    fn fill(&self, query: &str) -> String {
        let value = |found: &Captures| match self.values.get(&found[1]) {
            Some(value) => value.clone(),
            None => panic!("{}: no variable {} for {query}", self.dashboard.name, &found[0]),
        };
        Regex::new(r"\$([a-z_]+)").unwrap().replace_all(query, value).into()
    }

    /// The answers to a variable's query, in order.
    fn ask(&self, query: &str, regex: &Value) -> Vec<String> {
        let QueryRange { prometheus, end, .. } = self.range;
        let (function, arguments) = query.strip_suffix(')').unwrap().split_once('(').unwrap();
        let mut answers: Vec<String> = if function == "label_values" {
            let (selector, label) = arguments.rsplit_once(", ").unwrap();
            prometheus
                .series(selector)
                .iter()
                .filter_map(|labels| labels.get(label).cloned())
                .collect()
        } else {
            assert_eq!(function, "query_result");
            let regex = Regex::new(text(regex).trim_matches('/')).unwrap();
            let rows =
                prometheus.rows("query", &[("query", arguments), ("time", &end.to_string())]);
            let pairs = rows
                .iter()
                .flat_map(|row| &row.labels)
                .map(|(key, value)| format!("{key}=\"{value}\""));
            pairs.filter_map(|pair| Some(regex.captures(&pair)?[1].into())).collect()
        };
        answers.sort();
        answers.dedup();
        answers
    }

    pub fn run(&self, target: &Value) -> Vec<SeriesRow> {
        let QueryRange { prometheus, start, end } = self.range;
        let query = self.fill(text(&target["expr"]));
        // So that the last point is at the end.
        let (start, end) = ((end - (end - start).ceil()).to_string(), end.to_string());
        if target["instant"] == true {
            return prometheus.rows("query", &[("query", &query), ("time", &end)]);
        }
        let parameters = [("query", &*query), ("start", &start), ("end", &end), ("step", "1")];
        prometheus.rows("query_range", &parameters)
    }

    /// `name` is a panel's title, for its first query, or "title/column".
    pub fn rows(&self, name: &str) -> Vec<SeriesRow> {
        let (title, column) = name.split_once('/').unzip();
        let panels =
            self.dashboard.panels().filter(|panel| panel["title"] == title.unwrap_or(name));
        let mut targets = panels.flat_map(|panel| list(&panel["targets"]));
        self.run(targets.find(|target| column.is_none_or(|id| target["refId"] == id)).expect(name))
    }

    /// Of the only series that has this label, which is "name=value", or "" for any.
    #[track_caller]
    pub fn value(&self, name: &str, label: &str) -> f64 {
        let rows = self.rows(name);
        let has = |row: &&SeriesRow| {
            label.split_once('=').is_none_or(|(key, value)| row.label(key) == value)
        };
        let found: Vec<_> = rows.iter().filter(has).collect();
        assert_eq!(found.len(), 1, "{name}, {label}: {rows:#?}");
        found[0].value
    }

    /// Each row's values of these labels, joined by spaces, and sorted.
    pub fn cells(&self, name: &str, labels: &str) -> Vec<String> {
        let mut cells: Vec<_> = self.rows(name).iter().map(|row| row.cells(labels)).collect();
        cells.sort();
        cells
    }
}
