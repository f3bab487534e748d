//! A limit on how often something may happen, with room for a burst.

use crate::record::SECOND_NS;

pub(super) struct Allowance {
    burst: f64,
    per_second: f64,
    left: f64,
    at_ns: u64,
}

impl Allowance {
    pub fn new(burst: u32, per_second: u32) -> Self {
        Self { burst: burst.into(), per_second: per_second.into(), left: burst.into(), at_ns: 0 }
    }

    pub fn take(&mut self, now_ns: u64) -> bool {
        let seconds = now_ns.saturating_sub(self.at_ns) as f64 / SECOND_NS as f64;
        self.at_ns = self.at_ns.max(now_ns);
        self.left = self.burst.min(self.left + seconds * self.per_second);
        let allowed = self.left >= 1.0;
        self.left -= f64::from(u8::from(allowed));
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_steady_rate() {
        let mut allowance = Allowance::new(5, 2);
        let mut taken = |at_ns| (0..10).filter(|_| allowance.take(at_ns)).count();
        assert_eq!([0, SECOND_NS, 60 * SECOND_NS].map(&mut taken), [5, 2, 5]);
    }
}
