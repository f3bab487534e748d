//! The series of one scrape: collecting them, capping them, and writing them out.

use std::borrow::Cow;
use std::fmt;

use observer_analysis::live::STALLS;
use observer_analysis::total;
use observer_model::text::printable;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabel, EncodeLabelSet, LabelSetEncoder, NoLabelSet,
};
use prometheus_client::metrics::MetricType;

use super::catalog::{Metric, MetricKind};

/// Room for any Kubernetes name.
const VALUE_BYTES: usize = 256;

/// The labels that all series of one job or GPU have.
pub(super) type CommonLabels = Vec<(&'static str, String)>;

/// A label's value. An unknown one is left out.
#[derive(Clone, Debug)]
pub(super) enum LabelValue<'a> {
    Number(Option<u32>),
    Text(Cow<'a, str>),
}

impl<'a> From<&'a str> for LabelValue<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Option<u32>> for LabelValue<'_> {
    fn from(number: Option<u32>) -> Self {
        Self::Number(number)
    }
}

/// Somebody else's text as a label's value, which a terminal may get to see. Empty if unknown.
pub(super) fn shown(text: Option<&str>) -> String {
    let mut text = printable(text.unwrap_or_default());
    text.truncate(text.floor_char_boundary(VALUE_BYTES));
    text
}

pub(super) fn count(count: impl Into<Option<u64>>) -> Option<f64> {
    count.into().map(|count| count as f64)
}

pub(super) fn seconds(ns: impl Into<Option<u64>>) -> Option<f64> {
    count(ns).map(|ns| ns / 1e9)
}

pub(super) fn flag(is_so: impl Into<Option<bool>>) -> Option<f64> {
    is_so.into().map(f64::from)
}

pub(super) struct MetricSeries<'a> {
    metric: Metric,
    common: &'a [(&'static str, String)],
    /// In the catalog's order.
    own: Vec<LabelValue<'a>>,
    /// Of a histogram, its sum.
    value: f64,
    /// Upper bounds, and the count of each alone.
    buckets: Vec<(f64, u64)>,
}

impl MetricSeries<'_> {
    /// How many Prometheus will store. A histogram has its sum and count too.
    pub fn size(&self) -> usize {
        if self.buckets.is_empty() { 1 } else { self.buckets.len() + 2 }
    }
}

/// The series of one job, one GPU or the node, the most needed first.
pub(super) struct SeriesSet<'a> {
    pub series: Vec<MetricSeries<'a>>,
    common: &'a [(&'static str, String)],
    is_stale: bool,
}

impl<'a> SeriesSet<'a> {
    pub fn new(common: &'a [(&'static str, String)], is_stale: bool) -> Self {
        Self { series: Vec::new(), common, is_stale }
    }

    /// An unknown value makes no series.
    pub fn put(&mut self, metric: Metric, own: &[LabelValue<'a>], value: Option<f64>) {
        debug_assert_eq!(own.len(), metric.spec().labels.len(), "{metric:?}");
        let is_withheld = self.is_stale && metric.spec().kind == MetricKind::Reading;
        if let Some(value) = value.filter(|_| !is_withheld) {
            let (common, own) = (self.common, own.to_vec());
            self.series.push(MetricSeries { metric, common, own, value, buckets: Vec::new() });
        }
    }

    /// One series for each value of the last label.
    pub fn each<const N: usize>(
        &mut self,
        metric: Metric,
        first: &[LabelValue<'a>],
        values: [(&'a str, Option<f64>); N],
    ) {
        for (last, value) in values {
            self.put(metric, &[first, &[last.into()]].concat(), value);
        }
    }

    pub fn histogram(&mut self, metric: Metric, sum: f64, buckets: Vec<(f64, u64)>) {
        let common = self.common;
        self.series.push(MetricSeries { metric, common, own: Vec::new(), value: sum, buckets });
    }

    pub fn pressure(&mut self, metric: Metric, stalls_ns: [Option<u64>; STALLS.len()]) {
        for ((resource, kind), ns) in STALLS.into_iter().zip(stalls_ns) {
            self.put(metric, &[resource.into(), kind.into()], seconds(ns));
        }
    }

    pub fn size(&self) -> usize {
        self.series.iter().map(MetricSeries::size).sum()
    }

    pub fn label_bytes(&self) -> usize {
        self.common.iter().map(|(key, value)| key.len() + value.len()).sum()
    }

    /// Keeps the first series, up to this size.
    pub fn cut(&mut self, mut size: usize) {
        let fits = |series: &&MetricSeries| {
            size.checked_sub(series.size()).map(|left| size = left).is_some()
        };
        let kept = self.series.iter().take_while(fits).count();
        self.series.truncate(kept);
    }
}

impl EncodeLabelSet for MetricSeries<'_> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        for (key, value) in self.common.iter().filter(|label| !label.1.is_empty()) {
            (*key, value).encode(encoder.encode_label())?;
        }
        for (&key, label) in self.metric.spec().labels.iter().zip(&self.own) {
            match label {
                LabelValue::Number(Some(number)) => {
                    (key, *number).encode(encoder.encode_label())?
                }
                LabelValue::Text(text) if !text.is_empty() => {
                    (key, text.as_ref()).encode(encoder.encode_label())?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The format wants each metric's series together.
pub(super) fn encode(sets: &[SeriesSet], mut encoder: DescriptorEncoder) -> fmt::Result {
    let mut all: Vec<_> = sets.iter().flat_map(|set| &set.series).collect();
    all.sort_by_key(|series| series.metric);
    for family in all.chunk_by(|a, b| a.metric == b.metric) {
        let spec = family[0].metric.spec();
        let (name, kind) = match spec.kind {
            // The library adds the suffix.
            MetricKind::Counter => (spec.name.trim_end_matches("_total"), MetricType::Counter),
            MetricKind::Histogram => (spec.name, MetricType::Histogram),
            MetricKind::Reading | MetricKind::Fact => (spec.name, MetricType::Gauge),
        };
        let mut encoder = encoder.encode_descriptor(name, spec.help, None, kind)?;
        for &series in family {
            let MetricSeries { value, buckets, .. } = series;
            let mut encoder = encoder.encode_family(series)?;
            match spec.kind {
                MetricKind::Counter => encoder.encode_counter::<NoLabelSet, _, f64>(value, None)?,
                MetricKind::Histogram => {
                    let count = total(buckets.iter().map(|bucket| bucket.1));
                    encoder.encode_histogram::<NoLabelSet>(*value, count, buckets, None)?;
                }
                MetricKind::Reading | MetricKind::Fact => encoder.encode_gauge(value)?,
            }
        }
    }
    Ok(())
}
