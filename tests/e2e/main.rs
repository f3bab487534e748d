//! The built binary and real probes, over a simulated GPU. Run with `cargo xtask test`.

mod artifacts;
mod commands;
mod devices;
#[path = "../harness/mod.rs"]
mod harness;
mod kernel;
mod known_answer;
mod libraries;
mod processes;
