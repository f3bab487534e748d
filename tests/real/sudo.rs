//! The first command that a user types: real sudo, an activated environment, and a real trainer.

use std::os::unix::fs::MetadataExt;

use crate::harness::*;
use crate::{asset, real_bed};

#[test]
fn a_user_trains_in_their_active_environment_and_owns_a_session_without_a_warning() {
    let bed = real_bed();
    let (torch, trainer, scripts) = (asset("torch"), asset("trainer"), source("real"));
    let space =
        Namespace::with_sudo(&bed, &[("torch", &torch), ("trainer", &trainer), ("real", &scripts)]);
    let line = r#"set -e; torch/bin/python -m venv --without-pip --system-site-packages venv
        echo /srv/trainer/lib/*/site-packages > "$(echo venv/lib/*/site-packages)/trainer.pth"
        . venv/bin/activate
        sudo "$(which stormlog-observe)" run -- python real/trainer.py"#;
    let output = RunOutput::of(&mut space.shell(Namespace::USER, line)).ok();
    assert!(output.stdout.ends_with("trained 75\n"), "{output:?}");
    assert!(!output.stderr.lines().any(|line| line.starts_with("warning")), "{}", output.stderr);
    let owners = files_under(bed.out()).into_iter().map(|path| path.metadata().unwrap().uid());
    assert_eq!(std::collections::BTreeSet::from_iter(owners), [Namespace::USER].into());
    // It gives 3 for a finding that is a warning.
    let analyzed =
        RunOutput::of(&mut space.shell(Namespace::USER, "stormlog-observe analyze --json"));
    assert_eq!(analyzed.ok().json()["payload"]["coverage"]["ebpf"], true);
}
