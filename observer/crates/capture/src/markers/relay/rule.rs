//! `--mark REGEX=PHASE`, and finding the lines of a stream that match.

use std::borrow::Cow;
use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;

use crate::markers::lines::LineSplitter;
use crate::markers::marker;

/// A program colours its output only for a terminal, and a rule should match either way.
static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x1b\[[0-?]*[ -/]*[@-~]").expect("the pattern is valid"));

#[derive(Clone, Debug)]
pub struct MarkRule {
    pub(super) pattern: Regex,
    pub(super) phase: String,
}

impl FromStr for MarkRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pattern, phase) = text
            .rsplit_once('=')
            .filter(|(pattern, _)| !pattern.is_empty())
            .ok_or("expected REGEX=PHASE, such as '^Epoch 1/=train'")?;
        let phase = marker::name(phase).map_err(|problem| format!("the phase {}", problem.what))?;
        Ok(Self { pattern: Regex::new(pattern).map_err(|error| error.to_string())?, phase })
    }
}

pub(super) struct LineMatcher {
    rules: Vec<MarkRule>,
    lines: LineSplitter,
    /// The rule that the unfinished line has matched already.
    early: Option<usize>,
}

impl LineMatcher {
    pub fn new(rules: Vec<MarkRule>) -> Self {
        Self { rules, lines: LineSplitter::default(), early: None }
    }

    /// For each line that these bytes finish, gives the first rule that it matches.
    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(usize)) {
        let Self { rules, lines, early } = self;
        lines.feed(bytes, |line| {
            let early = early.take();
            if let Some(rule) = first_match(rules, line)
                && Some(rule) != early
            {
                each(rule);
            }
        });
    }

    pub fn has_unfinished(&self) -> bool {
        self.lines.partial().is_some()
    }

    /// The same for a line that has no end yet, such as a prompt.
    pub fn match_unfinished(&mut self) -> Option<usize> {
        let rule = first_match(&self.rules, self.lines.partial()?)?;
        (self.early.replace(rule) != Some(rule)).then_some(rule)
    }
}

fn first_match(rules: &[MarkRule], line: &[u8]) -> Option<usize> {
    let text = String::from_utf8_lossy(line);
    let text = text.trim_start_matches('\u{feff}');
    let text = if line.contains(&0x1b) { ESCAPE.replace_all(text, "") } else { Cow::from(text) };
    rules.iter().position(|rule| rule.pattern.is_match(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher() -> LineMatcher {
        LineMatcher::new(
            ["^lr=.* go$=train", "(?i)lr=load"].map(|rule| rule.parse().unwrap()).into(),
        )
    }

    fn feed(matcher: &mut LineMatcher, bytes: &[u8]) -> Vec<usize> {
        let mut found = Vec::new();
        matcher.feed(bytes, |rule| found.push(rule));
        found
    }

    #[test]
    fn the_first_rule_wins_whatever_the_colours_line_ends_and_encoding() {
        let output = b"\x1b[1;32mlr\x1b[0m=1 go\r\nother\nLR\rlr=caf\xe9 go\n";
        assert_eq!(feed(&mut matcher(), output), [0, 1, 0]);
    }

    #[test]
    fn a_line_that_matched_before_its_end_counts_again_only_for_another_rule() {
        let mut matcher = matcher();
        for (rest, later) in [(&b" stop\n"[..], vec![]), (b" go\n", vec![0])] {
            assert!(feed(&mut matcher, b"lr=1").is_empty());
            assert_eq!([(); 2].map(|()| matcher.match_unfinished()), [Some(1), None]);
            assert_eq!(feed(&mut matcher, rest), later);
        }
    }
}
