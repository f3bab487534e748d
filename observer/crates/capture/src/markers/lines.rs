//! Cutting a stream of bytes into lines, in bounded memory.

/// The most of a line that is kept. An append of this size is one `write` in any language.
pub(super) const MAX_LINE_BYTES: usize = 4096;

/// A line ends at LF or CR, so a progress bar is many lines. Empty ones are left out.
#[derive(Default)]
pub(super) struct LineSplitter {
    /// May hold one byte more than the limit, which shows that the line was too long.
    partial: Vec<u8>,
    lacks_its_start: bool,
}

impl LineSplitter {
    /// For a stream that is joined after this byte.
    pub fn after(byte: Option<&u8>) -> Self {
        Self { partial: Vec::new(), lacks_its_start: byte.is_some_and(|byte| !is_end(byte)) }
    }

    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(&[u8])) {
        for piece in bytes.split_inclusive(is_end) {
            let ended = piece.split_last().filter(|(last, _)| is_end(last)).map(|split| split.1);
            let (text, room) = (ended.unwrap_or(piece), MAX_LINE_BYTES + 1 - self.partial.len());
            self.partial.extend_from_slice(&text[..text.len().min(room)]);
            if ended.is_some() {
                if let Some(line) = self.partial() {
                    each(line);
                }
                self.partial.clear();
                self.lacks_its_start = false;
            }
        }
    }

    /// The line that has no end yet.
    pub fn partial(&self) -> Option<&[u8]> {
        Some(&self.partial[..]).filter(|line| !line.is_empty() && !self.lacks_its_start)
    }
}

fn is_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn cut(mut lines: LineSplitter, text: &str, size: usize) -> Vec<String> {
        let mut found = Vec::new();
        for piece in text.as_bytes().chunks(size) {
            lines.feed(piece, |line| found.push(String::from_utf8_lossy(line).into_owned()));
        }
        found
    }

    #[test]
    fn lines_are_the_same_however_the_bytes_arrive() {
        let long = "x".repeat(3 * MAX_LINE_BYTES);
        let text = format!("é\r\n\nb\r{long}\nc\nunfinished");
        for size in [1, 2, 7, text.len()] {
            assert_eq!(
                cut(LineSplitter::default(), &text, size),
                ["é", "b", &long[..=MAX_LINE_BYTES], "c"]
            );
        }
    }

    #[test]
    fn a_line_whose_start_was_missed_is_left_out() {
        assert_eq!(cut(LineSplitter::after(Some(&b'o')), "ad\ntrain\n", 3), ["train"]);
        assert_eq!(cut(LineSplitter::after(Some(&b'\n')), "load\n", 3), ["load"]);
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn any_text_in_any_pieces_gives_its_finished_lines(
            text in "[aé \r\n]{0,60}",
            size in 1..20usize,
        ) {
            let mut expected: Vec<_> = text.split(['\r', '\n']).collect();
            expected.pop();
            expected.retain(|line| !line.is_empty());
            prop_assert_eq!(cut(LineSplitter::default(), &text, size), expected);
        }
    }
}
