//! The inference dashboard, on a server that is sent more than it can take.

use std::fs;

use super::dashboard::{Dashboard, QueryRange};
use super::fleet::now;
use super::prometheus::{Prometheus, promtool};
use crate::harness::*;

#[test]
fn every_panel_has_data_while_a_queue_grows() {
    let (bed, start) = (TestBed::new(), now());
    let load = "--listen 0 --arrival fixed:10 --requests 1000 --max-tokens 11 --warm-up 0";
    let server = chat_server("--slots 1 --first-ms 50 --token-ms 15");
    let observer = Running::until("case 1", &mut bed.server(load, &server));
    let endpoint = observer.endpoint();
    let prometheus = Prometheus::start(&[("a", endpoint.address())]);
    prometheus.wait_for(r#"increase(stormlog_job_requests_total{outcome="ok"}[1m]) > 50"#);
    prometheus.wait_for(r#"ALERTS{alertname="StormlogFirstTokenSlow"}"#);
    fs::write(bed.path("scrape"), endpoint.scrape().text).unwrap();
    RunOutput::of(promtool("check metrics").stdin(fs::File::open(bed.path("scrape")).unwrap()))
        .ok();

    let view = QueryRange { prometheus: &prometheus, start, end: now() }.open("inference", &[]);
    for target in Dashboard::named("inference").panels().flat_map(|panel| list(&panel["targets"])) {
        assert!(!view.run(target).is_empty(), "no data in {target}");
    }
    assert_eq!(
        [view.value("KV cache", ""), view.value("Prefix cache hits", "")]
            .map(|share| (share * 100.0).round()),
        [50.0, 25.0]
    );
    observer.signal(rustix::process::Signal::TERM);
    assert_eq!(observer.finish().code, Some(130));
}
