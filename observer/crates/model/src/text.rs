//! Text that comes from the job.

/// Room for all but the most extravagant C++ kernel names and command lines.
const NAME_BYTES: usize = 2048;

/// A name from the target, cut to a size that we are willing to keep.
pub fn clipped(name: &str) -> String {
    match name.split_at(name.floor_char_boundary(NAME_BYTES)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}..."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(clipped("short"), "short");
        assert_eq!(clipped(&"€".repeat(NAME_BYTES)), "€".repeat(NAME_BYTES / 3) + "...");
    }
}
