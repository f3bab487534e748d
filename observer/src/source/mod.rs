//! Polled sources.
