//! A session's correlation keys: from the operator, or else from the job's own variables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use observer_model::{Identity, secrets};

use super::identity::{launchers_job_id, recordable};
use super::{Invocation, ProcessOrigin, node};

const JOB_ID: &str = "job_id";
const RUN_ID: &str = "run_id";
/// Each key, and the variables that give it unless the operator names others.
const KEYS: [(&str, &[&str]); 10] = [
    (JOB_ID, &["STORMLOG_JOB_ID"]),
    (RUN_ID, &["STORMLOG_RUN_ID", "WANDB_RUN_ID", "MLFLOW_RUN_ID"]),
    ("cluster", &["STORMLOG_CLUSTER"]),
    ("team", &["STORMLOG_TEAM"]),
    ("environment", &["STORMLOG_ENVIRONMENT"]),
    ("workload", &["STORMLOG_WORKLOAD"]),
    ("model", &["STORMLOG_MODEL"]),
    ("model_revision", &["STORMLOG_MODEL_REVISION"]),
    ("release", &["STORMLOG_RELEASE"]),
    ("gpu_model", &["STORMLOG_GPU_MODEL"]),
];

/// What the user gave for every session, and which variables of a job give the rest.
#[derive(Clone, Debug, PartialEq)]
pub struct JobNamingRules {
    /// The values that the user gave, including the job id and the run id.
    given: BTreeMap<String, String>,
    variables: BTreeMap<String, Vec<String>>,
    /// Where the node's `/` is.
    pub node_root: PathBuf,
}

/// What a session says of its job.
#[derive(Clone, Debug, Default)]
pub struct JobNames {
    pub job_id: Option<String>,
    pub run_id: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub identity: Identity,
}

impl Default for JobNamingRules {
    fn default() -> Self {
        let owned = |(key, names): (&str, &[&str])| {
            (key.into(), names.iter().map(|&name| name.into()).collect())
        };
        Self { given: BTreeMap::new(), variables: KEYS.map(owned).into(), node_root: "/".into() }
    }
}

impl JobNamingRules {
    /// Sets a key for every session. It overrides the job's variables and any earlier call.
    pub fn set(&mut self, key: &str, value: String) {
        let is_secret = secrets::is_secret_name(key) && !value.is_empty();
        let value = if is_secret { secrets::MASK.into() } else { secrets::redact_id(&value) };
        self.given.insert(spelled(key), value);
    }

    /// Reads a key from these variables, in place of its default ones.
    pub fn read_from(&mut self, key: &str, variables: Vec<String>) {
        self.variables.insert(spelled(key), variables);
    }

    /// The name, if it is that of a variable that may be recorded.
    pub fn variable(name: &str) -> Result<String, String> {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err("expected a variable's name, such as SLURM_JOB_ACCOUNT".into());
        }
        match secrets::is_secret_name(name) {
            true => Err("it is named like a secret, and those are never recorded".into()),
            false => Ok(name.into()),
        }
    }

    /// The id that a job's own variables or cgroup give it. Opens nothing.
    pub fn own_job_id(&self, origin: &ProcessOrigin, invocation: &Invocation) -> Option<String> {
        self.variable_value(JOB_ID, invocation)
            .or_else(|| recordable(launchers_job_id(invocation)?))
            .or_else(|| origin.slurm_job.clone())
    }

    /// May read the node's files, and ask its user database. The process may have gone.
    pub fn names(&self, origin: &ProcessOrigin, invocation: &Invocation) -> JobNames {
        let variable_value =
            |key: &String| Some((key.clone(), self.variable_value(key, invocation)?));
        let mut labels: BTreeMap<_, _> = self.variables.keys().filter_map(variable_value).collect();
        labels.extend(self.own_job_id(origin, invocation).map(|id| (JOB_ID.into(), id)));
        labels.extend(self.given.clone());
        let mut take = |key| labels.remove(key).filter(|id| !id.trim().is_empty());
        let (job_id, run_id) = (take(JOB_ID), take(RUN_ID));
        JobNames { job_id, run_id, labels, identity: node::identity(&self.node_root, origin) }
    }

    fn variable_value(&self, key: &str, invocation: &Invocation) -> Option<String> {
        self.variables.get(key)?.iter().find_map(|name| recordable(invocation.variable(name)?))
    }
}

/// `model-revision` and `Team` mean our keys. Other keys stay as they were typed.
fn spelled(key: &str) -> String {
    let ours = key.replace('-', "_").to_ascii_lowercase();
    if KEYS.iter().any(|known| known.0 == ours) { ours } else { key.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(naming: &JobNamingRules, environment: &str) -> JobNames {
        let environment = environment.split(',').map(String::from).collect();
        let origin = ProcessOrigin { slurm_job: Some("cgroup".into()), ..ProcessOrigin::default() };
        naming.names(&origin, &Invocation { environment, ..Invocation::default() })
    }

    fn labels(names: &JobNames) -> String {
        Vec::from_iter(names.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }

    #[test]
    fn the_job_id_is_the_jobs_then_the_launchers_then_the_cgroups() {
        let id = |environment| names(&JobNamingRules::default(), environment).job_id.unwrap();
        assert_eq!(id("SLURM_JOB_ID=7,TORCHELASTIC_RUN_ID=t,STORMLOG_JOB_ID=mine"), "mine");
        assert_eq!(id("SLURM_JOB_ID=7,TORCHELASTIC_RUN_ID=t,STORMLOG_JOB_ID= "), "t");
        assert_eq!(id("SLURM_JOB_ID=7,TORCHELASTIC_RUN_ID=none"), "7");
        assert_eq!(id(""), "cgroup");
    }

    #[test]
    fn only_named_variables_are_read() {
        let environment = "STORMLOG_TEAM=vision,STORMLOG_X=1,MLFLOW_RUN_ID=m,ACCOUNT=a,OWNER=o";
        let mut naming = JobNamingRules::default();
        let found = names(&naming, environment);
        assert_eq!((labels(&found), found.run_id.unwrap()), ("team=vision".into(), "m".into()));
        naming.read_from("team", vec!["UNSET".into(), "ACCOUNT".into()]);
        naming.read_from("owner", vec!["OWNER".into()]);
        naming.read_from("run-id", Vec::new());
        let found = names(&naming, environment);
        assert_eq!((labels(&found), found.run_id), ("owner=o,team=a".into(), None));
    }

    #[test]
    fn the_operator_wins_but_does_not_change_how_jobs_are_told_apart() {
        let mut naming = JobNamingRules::default();
        for (key, value) in
            [("Team", "a"), ("job_id", "j"), ("model-revision", "r"), ("My-Key", "")]
        {
            naming.set(key, value.into());
        }
        let found = names(&naming, "STORMLOG_TEAM=b,STORMLOG_JOB_ID=own,STORMLOG_MODEL=m");
        assert_eq!(labels(&found), "My-Key=,model=m,model_revision=r,team=a");
        assert_eq!(found.job_id.unwrap(), "j");
        assert_eq!(naming.own_job_id(&ProcessOrigin::default(), &Invocation::default()), None);
    }

    #[test]
    fn values_are_bounded_and_hold_no_secret() {
        let environment = format!(
            "STORMLOG_TEAM=a{},STORMLOG_MODEL=https://me:hunter2@host/m,\
             STORMLOG_RUN_ID=hf_AbCdEfGhhunter2IjKlMnOp,WANDB_RUN_ID=w",
            "\u{e9}".repeat(100_000)
        );
        let found = names(&JobNamingRules::default(), &environment);
        assert_eq!(found.labels["team"].len(), crate::target::identity::MAX_LABEL_BYTES - 1);
        assert_eq!(found.labels["model"], "https://[redacted]@host/m");
        assert_eq!(found.run_id.unwrap(), "w");
        let mut naming = JobNamingRules::default();
        naming.set("data", "https://host/d?sig=hunter2".into());
        naming.set("api_key", "hunter2".into());
        assert!(!labels(&names(&naming, "")).contains("hunter2"));
        for name in ["WANDB_API_KEY", "$TEAM", ""] {
            assert!(JobNamingRules::variable(name).is_err(), "{name}");
        }
    }
}
