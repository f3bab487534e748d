//! A [`Summary`](observer_analysis::Summary) for people and for programs. No output has an analysis
//! of its own.

mod cases;
pub mod check;
pub mod compare;
pub mod diagnose;
pub mod export;
pub mod html;
pub mod infer;
pub mod query;
pub mod report;
pub mod table;
pub mod text;
pub mod top;
