//! The built binary and real probes, over a simulated GPU. Run with `cargo xtask test`.

mod artifacts;
mod budget;
mod clocks;
mod commands;
mod context;
mod damage;
mod demo;
mod devices;
mod diagnose;
mod disks;
mod hangs;
#[path = "../harness/mod.rs"]
mod harness;
mod hostile;
mod kernel;
mod killed;
mod known_answer;
mod leaks;
mod libraries;
mod lifecycle;
mod loss;
mod marks;
mod namespaces;
mod nvml_faults;
mod oom;
mod phases;
mod privilege;
mod processes;
mod profile;
mod ranks;
mod sharing;
mod verdicts;
mod waits;
