//! A counter that outlives its source: a reload can replace the agent's probes and sources.

#[derive(Clone, Copy, Default)]
pub(super) struct MonotonicCounter {
    last: u64,
    total: Option<u64>,
}

impl MonotonicCounter {
    /// A lower reading is of a source that began anew. A missing one changes nothing.
    pub fn take(&mut self, reading: Option<u64>) -> Option<u64> {
        if let Some(reading) = reading {
            let rise = reading.checked_sub(self.last).unwrap_or(reading);
            (self.last, self.total) = (reading, Some(rise.saturating_add(self.total.unwrap_or(0))));
        }
        self.total
    }

    pub fn take_all<const N: usize>(all: &mut [Self; N], readings: [Option<u64>; N]) {
        for (counter, reading) in all.iter_mut().zip(readings) {
            _ = counter.take(reading);
        }
    }

    pub fn total(self) -> Option<u64> {
        self.total
    }
}
