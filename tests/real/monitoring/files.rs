//! What can be checked with no agent running.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::process::Command;

use regex::Regex;
use serde_json::{Value, json};

use super::dashboard::{Dashboard, text};
use super::prometheus::promtool;
use super::shipped;
use crate::asset;
use crate::harness::*;

fn read(path: &str) -> String {
    fs::read_to_string(shipped(path)).unwrap()
}

/// The first group of each match.
fn matches(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|groups| groups[1].into()).collect()
}

fn rule_tests() -> Vec<String> {
    let files = files_under(shipped("prometheus")).into_iter();
    let names = files.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
    names.filter(|name| name.ends_with("_test.yml")).collect()
}

fn check_schema(paths: impl IntoIterator<Item = std::path::PathBuf>) -> RunOutput {
    let mut python = Command::new(asset("grafana-sdk/bin/python"));
    RunOutput::of(python.arg(source("real/monitoring/grafana_schema.py")).args(paths))
}

#[test]
fn promtool_accepts_the_configuration_and_the_rules_and_their_tests_pass() {
    RunOutput::of(&mut promtool("check config prometheus.yml")).ok();
    RunOutput::of(&mut promtool("check rules --lint-fatal alerts.yml")).ok();
    RunOutput::of(promtool("test rules").args(rule_tests())).ok();
}

#[test]
fn every_alert_names_its_object_and_causes_and_has_a_runbook_section_and_both_tests() {
    let (rules, runbook) = (read("prometheus/alerts.yml"), read("../docs/runbook.md"));
    let tests: String =
        rule_tests().iter().map(|file| read(&format!("prometheus/{file}"))).collect();
    let fired = matches(r"alertname: (\w+)\s+eval_time: \w+\s+exp_alerts:\s+- ", &tests);
    let quiet = matches(r"alertname: (\w+), eval_time: \w+, exp_alerts: \[\]", &tests);
    let alerts = matches(r"- alert: (\w+)", &rules);
    assert!(!alerts.is_empty());
    assert_eq!((&fired, &quiet), (&alerts, &alerts));
    for rule in rules.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        for part in ["severity: ", "summary: ", "{{ $labels.instance }}", "causes: "] {
            assert!(rule.contains(part), "{name} lacks {part}");
        }
        let anchor = matches(r"runbook: docs/runbook\.md#(\S+)", rule).pop_first().expect(name);
        let heading =
            |section: &str| section.lines().next().unwrap().to_lowercase().replace(' ', "-");
        let section = runbook.split("\n## ").find(|section| heading(section) == anchor);
        assert!(
            section.is_some_and(|section| section.contains(name)),
            "no section {anchor} on {name}"
        );
    }
}

#[test]
fn the_dashboards_fit_grafanas_schema() {
    assert_eq!(Dashboard::all().len(), 7);
    check_schema(files_under(shipped("grafana"))).ok();
}

#[test]
fn a_broken_dashboard_does_not() {
    let good = Dashboard::named("fleet").json;
    let first =
        |kind: &str| list(&good["panels"]).iter().position(|panel| panel["type"] == kind).unwrap();
    let [stat, table, graph] =
        ["stat", "table", "timeseries"].map(|kind| format!("/panels/{}", first(kind)));
    let defaults = format!("{graph}/fieldConfig/defaults");
    let overrides = json!([{"properties": [{"id": "custom.width", "value": "wide"}]}]);
    // Where, the key to set there, its value, and a part of what must be said.
    let damage = [
        ("", "schemaVersion", json!("41"), "is not a int"),
        ("", "graphTooltip", json!(7), "is not one of"),
        ("", "panel", json!([]), "is no key"),
        ("/templating/list/1", "type", json!("querry"), "is not one of"),
        (&stat, "type", json!("statistic"), "is no kind of panel"),
        (&stat, "gridPos", json!({"w": "3"}), "gridPos.w"),
        (&stat, "options", json!({"colorMode": "rainbow"}), "options.colorMode"),
        (&stat, "targets", json!([{"refId": "A"}]), "expr: is missing"),
        (&table, "options", json!({"colorMode": "none"}), "is no key of Options"),
        (&table, "fieldConfig", json!({"overrides": overrides}), "custom.width"),
        (&defaults, "unit", json!("byte"), "is no unit"),
        (&defaults, "custom", json!({"stacking": {"mode": "up"}}), "stacking.mode"),
    ];
    let bed = TestBed::new();
    let write = |(index, (place, key, value, _)): (usize, &(&str, &str, Value, &str))| {
        let (mut broken, path) = (good.clone(), bed.path(&format!("{index}.json")));
        broken.pointer_mut(place).unwrap()[key] = value.clone();
        fs::write(&path, broken.to_string()).unwrap();
        path.into()
    };
    let output = check_schema(damage.iter().enumerate().map(write));
    assert_eq!((output.code, output.stdout.lines().count()), (Some(1), damage.len()), "{output:?}");
    for (said, (.., expected)) in output.stdout.lines().zip(damage) {
        assert!(said.contains(expected), "{said:?} does not say {expected:?}");
    }
}

#[test]
fn panels_are_described_do_not_overlap_and_link_to_what_exists() {
    let source = json!({"uid": "$datasource"});
    for dashboard in Dashboard::all() {
        assert_eq!(dashboard.json["uid"], format!("stormlog-{}", dashboard.name));
        for panel in dashboard.panels() {
            assert!(panel["description"].is_string() && panel["datasource"] == source, "{panel}");
        }
        let (mut ids, mut cells) = (BTreeSet::new(), BTreeSet::new());
        for panel in list(&dashboard.json["panels"]) {
            let [x, y, w, h] = ["x", "y", "w", "h"].map(|key| number(&panel["gridPos"][key]));
            let mut own = (x..x + w).flat_map(|x| (y..y + h).map(move |y| (x, y)));
            assert!(own.all(|cell| cell.0 < 24 && cells.insert(cell)), "{panel}");
            assert!(ids.insert(number(&panel["id"])), "{panel}");
        }
        for link in matches(r"/d/stormlog-([^=]+)=", &dashboard.json.to_string()) {
            let (name, variable) = link.split_once("?var-").unwrap();
            assert!(
                Dashboard::named(name)
                    .variables()
                    .iter()
                    .any(|defined| defined["name"] == variable)
            );
        }
    }
}

/// The labels of each metric, by the tables of `docs/reference/metrics.md`.
fn documented() -> BTreeMap<String, BTreeSet<String>> {
    let page = read("../docs/reference/metrics.md");
    let rows: Vec<Vec<&str>> = page.lines().map(|line| line.split('|').collect()).collect();
    let names = |cell: &str| matches(r"`(\w+)`", cell);
    let mut metrics = BTreeMap::new();
    for row in rows.iter().filter(|row| row.len() == 6 && row[1].starts_with(" `stormlog_")) {
        let name = row[1].trim().trim_matches('`');
        let mut labels = names(row[3]);
        let family = format!(" Every `stormlog_{}_*` series ", name.split('_').nth(1).unwrap());
        labels.extend(
            rows.iter().filter(|row| row.get(1) == Some(&&*family)).flat_map(|row| names(row[2])),
        );
        if row[2].trim() == "histogram" {
            metrics.insert(format!("{name}_bucket"), &labels | &["le".into()].into());
        }
        metrics.insert(name.into(), labels);
    }
    metrics
}

/// A misspelt label in a `by`, a legend or a matcher is no error to Prometheus, and still gives data.
#[test]
fn every_metric_and_label_in_use_is_documented() {
    let metrics = documented();
    let check = |place: &str, text: &str| {
        let mut known = matches(r#""(\w+)", "[^"]*", "\w*", "[^"]*"\)"#, text);
        known.extend(["instance", "job"].map(String::from));
        for name in matches(r"(?:^|[^:])\b(stormlog_\w+)", text) {
            known.extend(metrics.get(&name).unwrap_or_else(|| panic!("{place}: {name}")).clone());
        }
        if text.contains("ALERTS") {
            known.extend(["alertname", "alertstate"].map(String::from));
            known.extend(metrics.values().flatten().cloned());
        }
        let lists = matches(r"\b(?:by|on|without|ignoring) \(([\w, ]+)\)", text);
        let mut used: BTreeSet<_> = lists.iter().flat_map(|list| matches(r"(\w+)", list)).collect();
        for pattern in [r#"(\w+)[=!][=~]?""#, r"\{\{(\w+)\}\}", r"\$labels\.(\w+)"] {
            used.extend(matches(pattern, text));
        }
        assert!(used.is_subset(&known), "{place}: {:?} in {text}", &used - &known);
    };
    for dashboard in Dashboard::all() {
        for panel in dashboard.panels() {
            for target in list(&panel["targets"]) {
                let legend = target["legendFormat"].as_str().unwrap_or_default();
                check(&dashboard.name, &format!("{} {legend}", text(&target["expr"])));
            }
        }
    }
    // A rule that is recorded goes with the alert that follows it.
    for rule in read("prometheus/alerts.yml").split("runbook: ") {
        check("alerts.yml", rule);
    }
    for file in rule_tests() {
        let series = matches(r"series: '([^']+)'", &read(&format!("prometheus/{file}")));
        for selector in &series {
            check(&file, selector);
        }
    }
}
