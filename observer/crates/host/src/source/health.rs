//! From the conditions of a source's lanes to one [`Health`] record for each change.

use std::collections::BTreeMap;

use observer_model::{Health, HealthState};

/// When every GPU fails in every lane, the first few causes say enough.
const MAX_CAUSES: usize = 3;

/// How one lane, or one whole source, is doing.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Condition {
    pub state: HealthState,
    pub cause: Option<String>,
}

impl Condition {
    pub const HEALTHY: Self = Self { state: HealthState::Healthy, cause: None };

    pub fn unsupported(cause: impl Into<String>) -> Self {
        Self { state: HealthState::Unsupported, cause: Some(cause.into()) }
    }

    pub fn degraded(cause: impl Into<String>) -> Self {
        Self { state: HealthState::Degraded, cause: Some(cause.into()) }
    }

    pub fn failed(cause: impl Into<String>) -> Self {
        Self { state: HealthState::Failed, cause: Some(cause.into()) }
    }

    /// Lanes that agree give their state to the source. Any mixture is degraded.
    fn of_all(lanes: &[&Self]) -> Self {
        let agreed = lanes
            .iter()
            .map(|lane| lane.state)
            .reduce(|a, b| if a == b { a } else { HealthState::Degraded });
        let mut causes: Vec<_> = lanes.iter().filter_map(|lane| lane.cause.as_deref()).collect();
        causes.sort_unstable();
        causes.dedup();
        if causes.len() > MAX_CAUSES {
            causes.truncate(MAX_CAUSES);
            causes.push("and more");
        }
        let cause = (!causes.is_empty()).then(|| causes.join("; "));
        Self { state: agreed.unwrap_or(HealthState::Healthy), cause }
    }
}

/// What the session has been told about each source.
#[derive(Default)]
pub(super) struct Announced(BTreeMap<&'static str, Condition>);

impl Announced {
    pub fn changes(&mut self, lanes: &[(&'static str, Condition)]) -> Vec<Health> {
        let mut by_source = BTreeMap::<_, Vec<_>>::new();
        for (source, condition) in lanes {
            by_source.entry(*source).or_default().push(condition);
        }
        let mut changes = Vec::new();
        for (source, lanes) in by_source {
            let now = Condition::of_all(&lanes);
            if self.0.insert(source, now.clone()).as_ref() != Some(&now) {
                changes.push(Health { source: source.into(), state: now.state, detail: now.cause });
            }
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_failed_lane_degrades_a_source_and_only_changes_are_told() {
        let mut announced = Announced::default();
        let mut states = |lanes: [&Condition; 2]| -> Vec<_> {
            let lanes = lanes.map(|lane| ("nvml", lane.clone()));
            announced.changes(&lanes).iter().map(|health| health.state).collect()
        };
        let (well, lost) = (&Condition::HEALTHY, &Condition::failed("lost"));
        assert_eq!(states([well, well]), [HealthState::Healthy]);
        assert_eq!(states([well, well]), []);
        assert_eq!(states([well, lost]), [HealthState::Degraded]);
        assert_eq!(states([lost, lost]), [HealthState::Failed]);
        assert_eq!(states([well, well]), [HealthState::Healthy]);
    }
}
