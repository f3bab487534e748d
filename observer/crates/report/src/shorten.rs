//! Fits text into a number of columns.

pub(crate) fn width(text: &str) -> usize {
    text.chars().count()
}

/// Drops the middle, since a path is known by its end and a command by its start.
pub(crate) fn shortened(text: &str, columns: usize) -> String {
    if width(text) <= columns {
        return text.into();
    }
    let tail = columns / 3;
    let start: String = text.chars().take(columns - tail - "...".len()).collect();
    let end: String = text.chars().skip(width(text) - tail).collect();
    format!("{start}...{end}")
}
