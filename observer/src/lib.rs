//! Observe a GPU job from outside, with eBPF and NVML.
//!
//! The command line, the JSON and the files are the interface. This library offers only [`main`].

mod analysis;
mod cli;
mod elf;
mod present;
mod probe;
mod record;
mod session;
mod source;
mod store;
mod target;
mod units;

pub use self::cli::main;

/// Property tests take the same cases on every run, so that CI fails only for a change.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5707);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..<_>::default() }
}
