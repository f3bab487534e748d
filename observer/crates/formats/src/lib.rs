//! Other tools' files.

pub mod anonymize;
