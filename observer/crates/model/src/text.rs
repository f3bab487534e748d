//! Text that comes from the job.

/// Room for all but the most extravagant C++ kernel names and command lines.
const NAME_BYTES: usize = 2048;

/// Cuts a name from the job to a bounded length.
pub fn clipped(name: &str) -> String {
    match name.split_at(name.floor_char_boundary(NAME_BYTES)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}..."),
    }
}

/// `text` with an escape for each character that could move the cursor, start a terminal command,
/// or hide or reorder what is around it.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let changes_layout = matches!(
            character,
            '\u{61c}'
                | '\u{200b}'..='\u{200f}'
                | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{206f}'
                | '\u{feff}'
        );
        if character.is_control() || changes_layout {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_commands_and_reordering_marks_are_escaped() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(clipped("short"), "short");
        assert_eq!(clipped(&"€".repeat(NAME_BYTES)), "€".repeat(NAME_BYTES / 3) + "...");
    }
}
