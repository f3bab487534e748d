//! Debian's Prometheus, on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::shipped;
use crate::asset;
use crate::harness::*;

pub type Labels = BTreeMap<String, String>;

/// One series of an answer, with its latest value.
#[derive(Debug)]
pub struct SeriesRow {
    pub labels: Labels,
    pub value: f64,
}

impl SeriesRow {
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    /// The values that it has of these labels. Both are lists with spaces between.
    pub fn cells(&self, labels: &str) -> String {
        let values = labels.split(' ').filter_map(|label| self.labels.get(label).cloned());
        values.collect::<Vec<_>>().join(" ")
    }
}

pub fn promtool(arguments: &str) -> Command {
    let mut command = Command::new(asset("prometheus/usr/bin/promtool"));
    command.args(arguments.split(' ')).current_dir(shipped("prometheus"));
    command
}

pub struct Prometheus {
    url: String,
    _server: Running,
    bed: TestBed,
}

impl Prometheus {
    /// With the shipped rules. It scrapes each node, given by its name and address, every second.
    pub fn start(nodes: &[(&str, &str)]) -> Self {
        let bed = TestBed::new();
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [shipped("prometheus/alerts.yml")],
            "scrape_configs": [{
                "job_name": "stormlog",
                "file_sd_configs": [{"files": ["nodes.json"], "refresh_interval": "1s"}],
            }],
        });
        fs::write(bed.path("prometheus.yml"), config.to_string()).unwrap();
        list_nodes(&bed, nodes);
        let program = asset("prometheus/usr/bin/prometheus");
        let line = r#"exec "$0" --config.file prometheus.yml --storage.tsdb.path data \
            --web.listen-address 127.0.0.1:0 --log.format json 2>log"#;
        let server = Running::spawn(&mut bed.command(&["sh", "-c", line, &program]));
        let mut log = String::new();
        eventually("Prometheus is ready", || {
            log = fs::read_to_string(bed.path("log")).unwrap_or_default();
            assert!(!log.contains(r#""level":"error""#), "{log}");
            log.contains("Server is ready") && log.contains("Listening on")
        });
        let line = log.lines().find(|line| line.contains("Listening on")).unwrap();
        let line: Value = serde_json::from_str(line).unwrap();
        let url = format!("http://{}/api/v1", line["address"].as_str().unwrap());
        Self { url, _server: server, bed }
    }

    pub fn scrape_instead(&self, nodes: &[(&str, &str)]) {
        list_nodes(&self.bed, nodes);
    }

    /// The `data` of a call to the HTTP API, which must succeed.
    pub fn get(&self, path: &str, parameters: &[(&str, &str)]) -> Value {
        let request = ureq::get(format!("{}/{path}", self.url)).query_pairs(parameters.to_vec());
        let request = request.config().http_status_as_error(false).proxy(None).build();
        let text = request.call().unwrap().body_mut().read_to_string().unwrap();
        let mut answer: Value = serde_json::from_str(&text).expect(&text);
        assert_eq!(answer["status"], "success", "{parameters:?}: {answer}");
        answer["data"].take()
    }

    /// A series that never had a finite value is left out, as a panel would show nothing of it.
    pub fn rows(&self, path: &str, parameters: &[(&str, &str)]) -> Vec<SeriesRow> {
        let row = |series: &Value| {
            let instant = std::slice::from_ref(&series["value"]);
            let points = series["values"].as_array().map_or(instant, Vec::as_slice);
            let mut values = points.iter().map(|point| point[1].as_str().unwrap().parse().unwrap());
            let value = values.rfind(|value: &f64| value.is_finite())?;
            Some(SeriesRow {
                labels: serde_json::from_value(series["metric"].clone()).unwrap(),
                value,
            })
        };
        list(&self.get(path, parameters)["result"]).iter().filter_map(row).collect()
    }

    pub fn query(&self, query: &str) -> Vec<SeriesRow> {
        self.rows("query", &[("query", query)])
    }

    /// Waits until the query has an answer.
    pub fn wait_for(&self, query: &str) {
        eventually(query, || {
            // The workloads share two cores with these queries.
            std::thread::sleep(std::time::Duration::from_millis(100));
            !self.query(query).is_empty()
        });
    }

    /// The labels of every series that a selector has ever matched.
    pub fn series(&self, selector: &str) -> Vec<Labels> {
        serde_json::from_value(self.get("series", &[("match[]", selector)])).unwrap()
    }
}

fn list_nodes(bed: &TestBed, nodes: &[(&str, &str)]) {
    let group = |(name, address): &(&str, &str)| json!({"targets": [address], "labels": {"instance": name}});
    fs::write(bed.path("nodes.new"), Value::from_iter(nodes.iter().map(group)).to_string())
        .unwrap();
    fs::rename(bed.path("nodes.new"), bed.path("nodes.json")).unwrap();
}
