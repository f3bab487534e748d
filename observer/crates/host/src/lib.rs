//! The machine and its processes.

mod clock;
pub mod elf;
pub mod patience;
pub mod python;
pub mod source;
pub mod target;
pub mod threads;

pub use self::clock::{Clock, monotonic_ns};
