//! The machine and its processes.

mod clock;
pub mod elf;
pub mod mounts;
pub mod patience;
pub mod python;
pub mod queue;
pub mod source;
pub mod target;
mod text;
pub mod threads;

pub use self::clock::{Clock, monotonic_ns};
