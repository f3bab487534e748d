//! Observe a GPU job from outside, with eBPF and NVML.

mod analysis;
mod present;
mod record;
mod source;
mod store;

/// Property tests take the same cases on every run, so that CI fails only for a change.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5707);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}
