//! Which events of a stream were tokens, and when the first and the last came.
//!
//! A token need not have text: a special one has none, nor has a part of a character. vLLM sends an
//! event with empty content for it, and llama-server sends nothing. An empty event may also only
//! open the stream or keep it alive, so the server's own count decides how many of them were tokens.

use observer_model::Request;

/// So that a request stays a short line of the journal. Later ones count in every other figure.
const MAX_GAPS: usize = 16_384;

#[derive(Default)]
pub(super) struct StreamedAnswer {
    is_open: bool,
    texts_ns: Vec<u64>,
    /// Events with empty content: before the first text, and after it.
    leading_ns: Vec<u64>,
    later_ns: Vec<u64>,
    /// When the server said why the answer ends.
    pub finish_ns: Option<u64>,
    /// By the server's count, the tokens of reasoning that it kept to itself.
    pub unsent_reasoning: u32,
}

/// What the delta of one event holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Text,
    Empty,
    Absent,
}

impl StreamedAnswer {
    pub fn push(&mut self, at_ns: u64, content: Content, is_last: bool) {
        let was_open = std::mem::replace(&mut self.is_open, true);
        if is_last {
            self.finish_ns.get_or_insert(at_ns);
        }
        match content {
            Content::Text => self.texts_ns.push(at_ns),
            Content::Empty if was_open && self.finish_ns.is_none() => match self.has_text() {
                true => self.later_ns.push(at_ns),
                false => self.leading_ns.push(at_ns),
            },
            Content::Empty | Content::Absent => {}
        }
    }

    pub fn has_text(&self) -> bool {
        !self.texts_ns.is_empty()
    }

    /// The number of events that may have been tokens.
    pub fn events(&self) -> usize {
        self.texts_ns.len() + self.leading_ns.len() + self.later_ns.len()
    }

    /// Sets the request's token times, and its count unless the server gave one.
    pub fn fill_request(self, request: &mut Request, max_tokens: u32) {
        let Self { texts_ns, leading_ns, later_ns, finish_ns, unsent_reasoning, .. } = self;
        let counted = request.output.from_server.then_some(request.output.count);
        let sent = counted.map(|tokens| tokens.saturating_sub(unsent_reasoning) as usize);
        let spare = sent.unwrap_or(max_tokens as usize).saturating_sub(texts_ns.len());
        let later = later_ns.len().min(spare);
        let leading = if sent.is_some() { leading_ns.len().min(spare - later) } else { 0 };

        // The first token is the first with text, in an answer that has any.
        let (mut times_ns, unseen) = match texts_ns.is_empty() {
            true => (leading_ns[leading_ns.len() - leading..].to_vec(), 0),
            false => ([&texts_ns, &later_ns[..later]].concat(), leading),
        };
        times_ns.sort_unstable();
        let has_silent_tokens = sent.is_some_and(|tokens| tokens > times_ns.len() + unseen);
        request.first_token_ns = times_ns.first().copied();
        request.last_token_ns = times_ns
            .last()
            .map(|&last_ns| last_ns.max(finish_ns.filter(|_| has_silent_tokens).unwrap_or(0)));
        request.tokens_before_first = unseen as u32 + counted.map_or(0, |_| unsent_reasoning);
        request.output.count = counted.unwrap_or(times_ns.len() as u32);
        let gap_us = |pair: &[u64]| ((pair[1] - pair[0]) / 1000).try_into().unwrap_or(u32::MAX);
        request.gaps_us = times_ns.windows(2).take(MAX_GAPS).map(gap_us).collect();
    }
}

#[cfg(test)]
mod tests {
    use observer_model::Tokens;
    use proptest::prelude::*;

    use super::*;

    const STEP_NS: u64 = 20_000_000;

    /// One character for each 20 ms: `t` is text, `e` an empty event, and `.` silence. The stream
    /// opens with an empty event, and ends with the last character.
    fn filled(script: &str, counted: Option<u32>, unsent_reasoning: u32) -> Request {
        let mut answer = StreamedAnswer { unsent_reasoning, ..Default::default() };
        answer.push(0, Content::Empty, false);
        for (kind, step) in script.chars().zip(1..).filter(|event| event.0 != '.') {
            let content = if kind == 't' { Content::Text } else { Content::Empty };
            answer.push(step * STEP_NS, content, false);
        }
        answer.push(script.len() as u64 * STEP_NS, Content::Empty, true);
        let output = Tokens { count: counted.unwrap_or(0), from_server: counted.is_some() };
        let mut request = Request { output, ..Request::default() };
        answer.fill_request(&mut request, 64);
        request
    }

    #[test]
    fn a_token_takes_its_true_time_wherever_the_text_is_missing() {
        for (why, script, counted, unsent, tokens, ttft_ms) in [
            ("all text", "tttt", Some(4), 0, 4, 20.0),
            ("empty at the end", "tteeeeee", Some(8), 0, 8, 20.0),
            ("silent at the end", "tt......", Some(8), 0, 8, 20.0),
            ("empty at the start", "eeeeettt", Some(8), 0, 8, 120.0),
            ("both in the middle", "te..e.et", Some(8), 0, 8, 20.0),
            ("no text at all", "eeee", Some(4), 0, 4, 20.0),
            ("no count", "tteeeeee", None, 0, 8, 20.0),
            ("no count, and kept alive", "eeettt", None, 0, 3, 80.0),
            ("kept alive around its tokens", "eeettteee", Some(3), 0, 3, 80.0),
            ("a late end", "ttt.....", Some(3), 0, 3, 20.0),
            ("reasoning that is not sent", ".....ttt", Some(8), 5, 8, 120.0),
        ] {
            let request = filled(script, counted, unsent);
            let figures = (request.output.count, request.ttft_ms(), request.tpot_ms());
            assert_eq!(figures, (tokens, Some(ttft_ms), Some(20.0)), "{why}");
        }
        assert_eq!(filled("tteee", Some(5), 0).gaps_us, [20_000; 4]);
    }

    #[test]
    fn empty_events_alone_are_no_tokens_unless_the_server_counts_them() {
        for (script, counted) in [("", None), ("", Some(64)), ("eee", None), ("eee", Some(0))] {
            assert_eq!(filled(script, counted, 0).first_token_ns, None, "{script} {counted:?}");
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn any_stream_gives_ordered_times(
            script in "[te.]{0,80}",
            counted in prop::option::of(0..100u32),
            unsent in 0..100u32,
        ) {
            let request = filled(&script, counted, unsent);
            prop_assert!(request.first_token_ns <= request.last_token_ns);
            prop_assert!(request.first_token_ns.is_some() || !script.contains('t'));
            prop_assert!(request.tpot_ms().is_none_or(|tpot_ms| tpot_ms > 0.0 && tpot_ms.is_finite()));
        }
    }
}
