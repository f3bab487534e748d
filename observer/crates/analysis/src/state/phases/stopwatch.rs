//! How long a marked phase has been open, by any recent moment.

/// Two for each of the latest occurrences. Past this, the older half is thinned, and the time
/// between two points that are left counts as evenly mixed.
const POINTS: usize = 256;

#[derive(Clone, Debug, Default)]
pub(super) struct Stopwatch {
    /// A time, and how long it had been open by then. Both rise.
    points: Vec<(u64, u64)>,
    open: u32,
}

impl Stopwatch {
    pub fn start(&mut self, at_ns: u64) {
        self.mark(at_ns);
        self.open += 1;
    }

    pub fn stop(&mut self, at_ns: u64) {
        self.mark(at_ns);
        self.open = self.open.saturating_sub(1);
    }

    fn mark(&mut self, at_ns: u64) {
        let at_ns = at_ns.max(self.last_ns());
        self.points.push((at_ns, self.reading(at_ns)));
        if self.points.len() > POINTS {
            let mut places = 0..;
            self.points.retain(|_| places.next().is_some_and(|n| n % 2 == 0 || n >= POINTS / 2));
        }
    }

    pub fn first_ns(&self) -> u64 {
        self.points.first().map_or(0, |point| point.0)
    }

    pub fn last_ns(&self) -> u64 {
        self.points.last().map_or(0, |point| point.0)
    }

    pub fn is_running(&self) -> bool {
        self.open > 0
    }

    pub fn reading(&self, at_ns: u64) -> u64 {
        let next = self.points.partition_point(|point| point.0 <= at_ns);
        let Some(&(from_ns, open_ns)) =
            next.checked_sub(1).and_then(|previous| self.points.get(previous))
        else {
            return 0;
        };
        let since_ns = at_ns - from_ns;
        match self.points.get(next) {
            Some(&(to_ns, later_ns)) => {
                let product = u128::from(since_ns) * u128::from(later_ns - open_ns);
                open_ns + (product / u128::from(to_ns - from_ns)) as u64
            }
            None if self.is_running() => open_ns + since_ns,
            None => open_ns,
        }
    }

    /// For how much of this stretch it was open.
    pub fn overlap_ns(&self, from_ns: u64, to_ns: u64) -> u64 {
        if !self.is_running() && self.last_ns() <= from_ns {
            return 0;
        }
        self.reading(to_ns).saturating_sub(self.reading(from_ns))
    }

    /// Forgets the time before this.
    pub fn restart(&mut self, at_ns: u64) {
        self.points = vec![(at_ns, 0)];
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn recent_occurrences_are_exact_and_old_ones_are_averaged() {
        let mut stopwatch = Stopwatch::default();
        for start_ns in (0..100_000).map(|n| n * 100) {
            stopwatch.start(start_ns);
            stopwatch.stop(start_ns + 25);
        }
        assert!(stopwatch.points.len() <= POINTS);
        assert_eq!((stopwatch.first_ns(), stopwatch.reading(u64::MAX)), (0, 2_500_000));
        assert_eq!(stopwatch.overlap_ns(9_999_810, 9_999_910), 25);
        assert_eq!(stopwatch.overlap_ns(9_999_830, 9_999_890), 0);
        assert!(stopwatch.overlap_ns(1_000_000, 2_000_000).abs_diff(250_000) < 100);
    }

    #[test]
    fn occurrences_that_overlap_count_once() {
        let mut stopwatch = Stopwatch::default();
        stopwatch.start(10);
        stopwatch.start(15);
        stopwatch.stop(20);
        assert_eq!(stopwatch.reading(28), 18);
        stopwatch.stop(30);
        assert_eq!(stopwatch.reading(99), 20);
    }
}
