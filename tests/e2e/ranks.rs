//! ranks.
