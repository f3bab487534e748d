//! The profile section.

use super::Page;
use crate::analysis::Summary;

pub(super) fn write(_page: &mut Page, _summary: &Summary) {}
