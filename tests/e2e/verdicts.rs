//! verdicts.
