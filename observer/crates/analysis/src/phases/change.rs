//! What the meters give: how much of something happened, between which two times.

use std::collections::VecDeque;
use std::sync::Arc;

use super::tally::{Figure, Key, List, Subject};
use super::world::{Lane, Lanes, World};

#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub from_ns: u64,
    pub to_ns: u64,
    /// Set for records that are written at each boundary of a phase, unless they are unchanged.
    /// What they add is then from after the last such boundary, but took at least this long.
    pub least_ns: Option<u64>,
}

impl Span {
    /// Never empty.
    pub fn between(from_ns: u64, to_ns: u64) -> Self {
        let to_ns = to_ns.max(1);
        Self { from_ns: from_ns.min(to_ns - 1), to_ns, least_ns: None }
    }

    /// For a counter that is read each `period_ns`, and written only when it has moved.
    pub fn polled(written_ns: u64, now_ns: u64, period_ns: u64, least_ns: u64) -> Self {
        let was_quiet = now_ns.saturating_sub(written_ns) > period_ns.saturating_mul(3) / 2;
        let read_ns = if was_quiet { now_ns.saturating_sub(period_ns.max(least_ns)) } else { 0 };
        Self { least_ns: Some(least_ns), ..Self::between(written_ns.max(read_ns), now_ns) }
    }

    pub fn ns(self) -> f64 {
        (self.to_ns - self.from_ns) as f64
    }
}

/// Whose phases a change counts in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Audience {
    Lanes(Lanes),
    /// The users of a device. They are looked up late, since the driver names them late.
    Gpu(u32),
}

impl From<Lane> for Audience {
    fn from(lane: Lane) -> Self {
        Self::Lanes(Lanes::only(lane))
    }
}

/// A change in what one lane holds of some memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Move {
    pub lane: Lane,
    pub layer: Figure,
    pub by_bytes: f64,
    /// How far above its old level it went meanwhile.
    pub rise_bytes: f64,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    Work,
    /// The exit of a child, which is a change unless the whole job is about to end.
    Exit,
    /// Memory that came into view or left it, which is no phase's doing.
    Sight,
}

#[derive(Clone, Debug)]
pub(super) enum What {
    Sums(Vec<(Key, f64)>),
    Named(List, (Lane, Arc<str>), f64),
    Peak(Key, f64),
    Move(Move),
    /// A new value of one of the job's own figures, or `None` for one that is not finite.
    Value((Lane, Arc<str>), Option<f64>),
}

#[derive(Clone, Debug)]
pub(super) struct Change {
    pub audience: Audience,
    pub span: Span,
    pub what: What,
}

/// What the meters write to.
#[derive(Clone, Debug, Default)]
pub(super) struct Sink {
    pub world: World,
    /// Oldest first.
    pub pending: VecDeque<Change>,
    /// The session's sampling interval.
    pub interval_ns: u64,
    /// The latest time from which there is no reading.
    pub unseen: std::ops::Range<u64>,
}

impl Sink {
    pub fn put(&mut self, audience: impl Into<Audience>, mut span: Span, what: What) {
        // A counter that was not read may have moved at any time since.
        if span.least_ns.is_some() && self.unseen.contains(&span.from_ns) {
            span = Span::between(self.unseen.start, span.to_ns);
        }
        self.pending.push_back(Change { audience: audience.into(), span, what });
    }

    /// An amount of `None` was not measured.
    pub fn sums(
        &mut self,
        audience: impl Into<Audience>,
        span: Span,
        subject: Subject,
        amounts: impl IntoIterator<Item = (Figure, Option<f64>)>,
    ) {
        let known = amounts.into_iter().filter_map(|(figure, amount)| Some((figure, amount?)));
        let noted = known.inspect(|it| self.world.note_measured(it.0)).filter(|it| it.1 != 0.0);
        let sums: Vec<_> = noted.map(|(figure, amount)| ((subject, figure), amount)).collect();
        if !sums.is_empty() {
            self.put(audience, span, What::Sums(sums));
        }
    }

    pub fn named(&mut self, list: List, lane: Lane, span: Span, name: &Arc<str>, amount: f64) {
        if amount > 0.0 {
            self.put(lane, span, What::Named(list, (lane, name.clone()), amount));
        }
    }
}
