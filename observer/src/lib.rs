//! Observe a GPU job from outside, with eBPF and NVML.
//!
//! The command line, the JSON and the files are the interface. This library offers only [`main`].

mod agent;
mod analysis;
mod anonymize;
mod cli;
mod companion;
mod elf;
#[cfg(test)]
mod fuzz;
mod load;
mod marks;
mod patience;
mod present;
mod probe;
mod python;
mod ration;
mod record;
mod session;
mod source;
mod store;
mod target;
mod threads;
mod units;

pub use self::cli::main;

#[cfg(test)]
use self::fuzz::seeded;
