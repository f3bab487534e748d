//! hangs.
