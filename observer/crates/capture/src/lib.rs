//! Capturing sessions.

pub mod agent;
pub mod companion;
pub mod marks;
pub mod server;
pub mod session;
