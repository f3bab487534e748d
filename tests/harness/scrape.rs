//! Reads an observer's metrics as Prometheus would.

use std::collections::BTreeMap;

use super::{PATIENCE, Running, eventually};

const ANNOUNCEMENT: &str = "serving metrics at ";

/// Where an observer serves, such as `http://127.0.0.1:9477`.
#[derive(Clone, Debug)]
pub struct MetricsEndpoint(pub String);

impl Running {
    /// Of an observer that was given `--listen`, once it has said `observing`.
    pub fn endpoint(&self) -> MetricsEndpoint {
        let url = self.said().lines().find_map(|line| line.strip_prefix(ANNOUNCEMENT));
        let url = url.unwrap_or_else(|| panic!("it does not serve:\n{}", self.said()));
        MetricsEndpoint(url.strip_suffix("/metrics").unwrap().into())
    }
}

impl MetricsEndpoint {
    /// Such as `127.0.0.1:9477`.
    pub fn address(&self) -> &str {
        self.0.strip_prefix("http://").unwrap()
    }

    /// The status and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let request = ureq::get(format!("{}{path}", self.0)).config();
        let request = request.proxy(None).http_status_as_error(false);
        let mut response = request.timeout_global(Some(PATIENCE)).build().call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn scrape(&self) -> ScrapedMetrics {
        let (status, text) = self.get("/metrics");
        assert_eq!(status, 200, "{text}");
        let samples =
            text.lines().filter(|line| !line.starts_with('#')).map(Sample::parse).collect();
        ScrapedMetrics { text, samples }
    }

    /// The first scrape of which this is so.
    pub fn until(
        &self,
        what: &str,
        mut is_so: impl FnMut(&ScrapedMetrics) -> bool,
    ) -> ScrapedMetrics {
        let mut last = LastScrape(None);
        eventually(what, || is_so(last.0.insert(self.scrape())));
        last.0.take().unwrap()
    }
}

/// Prints the last scrape of a wait that failed.
struct LastScrape(Option<ScrapedMetrics>);

impl Drop for LastScrape {
    fn drop(&mut self) {
        if let Some(scrape) = &self.0 {
            eprintln!("{}", scrape.text);
        }
    }
}

pub struct ScrapedMetrics {
    pub text: String,
    /// One for each series.
    pub samples: Vec<Sample>,
}

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl ScrapedMetrics {
    /// The series of this name that have these labels. As in PromQL, "" matches a missing label.
    pub fn all(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let fits = |sample: &&Sample| labels.iter().all(|&(key, value)| sample.label(key) == value);
        self.samples.iter().filter(|sample| sample.name == name).filter(fits).collect()
    }

    /// The value of the only such series, if there is one.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let all = self.all(name, labels);
        assert!(all.len() <= 1, "{all:#?}");
        all.first().map(|sample| sample.value)
    }

    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.all(name, labels).iter().map(|sample| sample.value).sum()
    }

    /// How many series have a name that starts so.
    pub fn count(&self, prefix: &str) -> usize {
        self.samples.iter().filter(|sample| sample.name.starts_with(prefix)).count()
    }
}

impl Sample {
    pub fn label(&self, key: &str) -> &str {
        self.labels.get(key).map_or("", String::as_str)
    }

    fn parse(line: &str) -> Self {
        let (series, value) = line.rsplit_once(' ').unwrap();
        let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
        let mut labels = BTreeMap::new();
        while let Some((key, quoted)) = rest.split_once("=\"") {
            let (mut characters, mut text) = (quoted.chars(), String::new());
            loop {
                text.push(match characters.next().unwrap() {
                    '"' => break,
                    '\\' => characters.next().filter(|&escaped| escaped != 'n').unwrap_or('\n'),
                    other => other,
                });
            }
            let earlier = labels.insert(key.trim_start_matches(',').into(), text);
            assert_eq!(earlier, None, "{line}");
            rest = characters.as_str();
        }
        assert_eq!(rest, "}", "{line}");
        Self { name: name.into(), labels, value: value.parse().unwrap() }
    }
}
