//! The overhead budget of one process: which groups of probes stay on, and when the others get a
//! window. This decides, from readings alone; the caller attaches and detaches.
//!
//! Groups that are on draw on a credit of probe time, which refills at a part of the budget. When it
//! runs out the hottest are detached, and from then on share short windows at random times, paid
//! from a second credit. A group that has gone quiet is left on again.
//!
//! A *hunt* is a window on the tensor group alone, long enough to see which tensors outlive a step.
//! Hunts are rare, and have a third credit. A *meeting* is a window on collectives that all ranks share.

mod estimate;
mod hooks;
mod meeting;
mod reading;
#[cfg(test)]
mod tests;

use observer_ebpf::{CallCounters, Group};
use observer_model::{SECOND_NS, Sampling};

use self::estimate::{LastSeen, Rates, Unseen};
pub(super) use self::hooks::{HookCredit, HookReading, hook_cost_ns};
use self::meeting::{Means, Meetings};
pub(super) use self::reading::Reading;

// Parts of the budget. They add up to less than all of it, since a hit's cost is modelled, and
// what attaching costs the job is not counted.
/// For the groups that are on, while no group is windowed.
const ALL_ON_PART: f64 = 0.6;
/// For the groups that are on, beside windows.
const SOME_ON_PART: f64 = 0.35;
const WINDOW_PART: f64 = 0.4;
/// While hunts are wanted, in place of [`WINDOW_PART`].
const WINDOW_AND_HUNT_PARTS: (f64, f64) = (0.15, 0.45);
/// While meetings are held, this much of those parts goes to them.
const MEETING_CUT: f64 = 0.3;
/// A group that takes less than this is rare. It stays on whatever the ledger takes.
const RARE_PART: f64 = 0.15;
/// The ledger loses its exactness only to calls that alone take this much.
const LEDGER_PART: f64 = 0.9;

/// A burst may take the budget of this much time at once: at 1%, some 13,000 launches.
const BURST_NS: f64 = 1.5e9;
/// The ledger's exactness is worth more, so it can save up this many bursts. Names start with as
/// many, since PyTorch registers 24,000 kernels as it is imported.
const LEDGER_BURSTS: f64 = 8.0;
/// Groups that spent at least this much of what the hottest did are detached with it.
const ALSO_HOT: f64 = 0.25;
/// Short enough to follow a short run; then longer, since each window has a fixed cost.
const PERIOD_NS: (f64, f64) = (0.15e9, 1e9);
const WINDOWS_SO_FAR: f64 = 25.0;
/// Windows that cover this much of the time are long enough to estimate from at any period.
const WELL_COVERED: f64 = 0.1;
/// A shorter window would be mostly its own opening and closing.
const MIN_WINDOW_NS: f64 = 1e6;
/// How much of a group's cost is remembered from one window to the next. A window's length must not
/// follow the last sample closely, or it would bias the estimate.
const MEMORY: f64 = 0.6;

/// A window costs the observer more the more processes have the library. With more than this many
/// windowed, each further one puts everybody's windows this much further apart.
const CROWD: (usize, f64) = (8, 0.45e9);
/// So that a hang is not hidden for long by an estimate that goes on rising.
const MAX_CROWD_PERIOD_NS: f64 = 25e9;
/// A window in which a group took this little of its share may have met the end of the work.
const QUIET: f64 = 0.1;

const COUNTED: [Group; 5] =
    [Group::Launch, Group::Copy, Group::Sync, Group::Tensor, Group::Collective];
const FOR_LEDGER: [Group; 4] = [Group::Ledger, Group::Pool, Group::Context, Group::Names];

#[derive(Debug, PartialEq)]
pub(super) enum Order {
    Keep,
    /// Leave exactly the groups of [`Budget::detached`] detached.
    Detach,
    /// Attach every group, then call [`Budget::opened`].
    Attach,
}

struct Windowed {
    last: LastSeen,
    /// The share of a thread that it takes while attached, as a slowly fading peak.
    share: f64,
    /// Its last window was far quieter than that.
    is_fading: bool,
    is_quiet: bool,
}

pub(super) struct Budget {
    /// `None` when the budget is off.
    share: Option<f64>,
    began_ns: u64,
    last: Reading,
    credit_ns: f64,
    /// When `credit_ns` was last full.
    when_full: Reading,
    ledger_credit_ns: [f64; FOR_LEDGER.len()],
    window_credit_ns: f64,
    windowed: [Option<Windowed>; Group::COUNT],
    windowed_since_ns: u64,
    open: Option<Reading>,
    /// When the open window ends, or the next one begins.
    due_ns: Option<u64>,
    /// The probe time that the next hunt should have, if one is wanted.
    pub hunt_cost_ns: Option<f64>,
    hunt_credit_ns: f64,
    /// Where the hunt in progress began, and what it may cost.
    hunt: Option<(Reading, f64)>,
    /// The part of the last hunt that was not probe time.
    pub hunt_own_share: f64,
    /// The groups that rounds need: none until the process makes a collective call.
    pub meets_for: &'static [Group],
    meetings: Meetings,
    /// How many of the observer's processes are windowed.
    pub crowd: usize,
    /// In a crowd, a window's rates stand until then, whatever they are. A time that depended on them
    /// would bias the estimate. Windows before it only find out whether the work has ended.
    stands_until_ns: u64,
    /// When each group was last left on.
    on_since_ns: [u64; Group::COUNT],
    unseen: Unseen,
    random: fastrand::Rng,
}

impl Budget {
    pub fn new(share: Option<f64>, now_ns: u64) -> Self {
        let burst_ns = share.unwrap_or(0.0) * BURST_NS;
        let last = Reading::blank(now_ns);
        Self {
            share,
            began_ns: now_ns,
            last,
            credit_ns: burst_ns,
            when_full: last,
            ledger_credit_ns: FOR_LEDGER
                .map(|it| if it == Group::Names { LEDGER_BURSTS * burst_ns } else { burst_ns }),
            window_credit_ns: 0.0,
            windowed: Default::default(),
            windowed_since_ns: now_ns,
            open: None,
            due_ns: None,
            hunt_cost_ns: None,
            hunt_credit_ns: 0.0,
            hunt: None,
            hunt_own_share: 1.0,
            meets_for: &[],
            meetings: Meetings::default(),
            crowd: 0,
            stands_until_ns: 0,
            on_since_ns: [now_ns; _],
            unseen: Unseen::default(),
            random: fastrand::Rng::with_seed(now_ns),
        }
    }

    pub fn is_windowed(&self, group: Group) -> bool {
        self.windowed[group as usize].is_some()
    }

    pub fn has_windows(&self) -> bool {
        self.windowed.iter().any(Option::is_some)
    }

    pub fn is_hunting(&self) -> bool {
        self.hunt.is_some()
    }

    /// Between windows.
    pub fn detached(&self) -> Vec<Group> {
        Group::ALL.iter().copied().filter(|&it| self.is_windowed(it) && !self.is_held(it)).collect()
    }

    /// Since when every call of a group has been seen. `None` while it is windowed.
    pub fn on_since_ns(&self, group: Group) -> Option<u64> {
        (!self.is_windowed(group)).then_some(self.on_since_ns[group as usize])
    }

    /// Whether a collective that begins now will be seen to end.
    pub fn sees_rounds(&self) -> bool {
        self.meets_for.iter().all(|&it| !self.is_windowed(it) || self.is_held(it))
    }

    /// Attached for a hunt or a meeting, which pays for it.
    fn is_held(&self, group: Group) -> bool {
        self.is_hunted(group) || self.meetings.is_open() && self.meets_for.contains(&group)
    }

    fn is_hunted(&self, group: Group) -> bool {
        group == Group::Tensor && self.is_hunting()
    }

    pub fn due_ns(&self) -> Option<u64> {
        self.due_ns.into_iter().chain(self.meetings.due_ns).min()
    }

    /// `detached` says that the last window's probes have all gone.
    pub fn review(&mut self, now: &Reading, detached: bool) -> Order {
        let Some(share) = self.share else { return Order::Keep };
        let before = self.last;
        self.account(share, now);
        let is_due = self.due_ns.is_some_and(|due_ns| now.at_ns >= due_ns);
        let hot = self.overdrawn(share, now);
        let closes = self.open.is_some() && (is_due || self.window_credit_ns < 0.0);
        let hunt_ends = self.hunt.is_some_and(|(start, cost_ns)| {
            now.spent_since(&start, |it| it == Group::Tensor) >= cost_ns
        });
        let meeting_turns = self.review_meetings(share, now, detached);
        if closes || hunt_ends || meeting_turns || !hot.is_empty() {
            let is_attached = self.open.is_some();
            self.close_window(share, now);
            self.demote(&hot, &before, now);
            self.update_hunt(hunt_ends, is_attached, now);
            self.schedule(share, now);
            self.review_meetings(share, now, false);
            return Order::Detach;
        }
        if is_due && self.open.is_none() {
            if detached && self.window_credit_ns >= self.window_share() * MIN_WINDOW_NS {
                return Order::Attach;
            }
            self.schedule(share, now);
        }
        Order::Keep
    }

    fn review_meetings(&mut self, share: f64, now: &Reading, is_ready: bool) -> bool {
        let mut held = self.meets_for.to_vec();
        held.retain(|&it| self.is_windowed(it));
        let means = Means {
            each_ns: share * BURST_NS,
            share: MEETING_CUT * WINDOW_PART * share,
            least_period_ns: self.crowd_period_ns(now) as u64,
        };
        self.meetings.review(now, &means, &held, is_ready)
    }

    /// Charges for hits that were not counted, since only their breakpoints were left. Gives their
    /// cost, at most.
    pub fn lingered(&mut self, lingering_ns: u64) -> u64 {
        let cost_ns = self.window_share() * lingering_ns as f64;
        self.window_credit_ns -= cost_ns;
        cost_ns as u64
    }

    pub fn opened(&mut self, now: &Reading) {
        let Some(share) = self.share else { return };
        self.account(share, now);
        let affordable_ns = self.window_credit_ns / self.window_share().max(f64::EPSILON);
        let length_ns = affordable_ns.clamp(MIN_WINDOW_NS, self.period_ns(now));
        self.open = Some(*now);
        self.due_ns = Some(now.at_ns + length_ns as u64);
    }

    /// The program has ended. Completes the estimates, and counts every group as on again.
    pub fn finish(&mut self, now: &Reading) {
        self.close_window(0.0, now);
        for &group in Group::ALL {
            if let Some(Windowed { last, .. }) = self.windowed[group as usize].take() {
                self.unseen.bridge(group, &last, now, &last.rates);
                self.on_since_ns[group as usize] = now.at_ns;
            }
        }
        (self.due_ns, self.hunt, self.meetings) = (None, None, Meetings::default());
    }

    /// The calls, and the number of the ledger's: as counted, plus those estimated between windows.
    pub fn estimate(&self, now: &Reading) -> (CallCounters, u64) {
        reading::split(self.figures(now))
    }

    pub fn collective_hits(&self, now: &Reading) -> u64 {
        self.figures(now)[reading::figures_of(Group::Collective).start]
    }

    fn figures(&self, now: &Reading) -> [u64; reading::FIGURES] {
        let (mut unseen, until) = (self.unseen.clone(), self.open.as_ref().unwrap_or(now));
        for (windowed, &group) in self.windowed.iter().zip(Group::ALL) {
            if let Some(Windowed { last, .. }) = windowed.as_ref().filter(|it| it.last.carries_on) {
                unseen.bridge(group, last, until, &last.rates);
            }
        }
        unseen.added_to(now)
    }

    pub fn sampling(&self, group: Group, now: &Reading) -> Sampling {
        let waiting = self.windowed[group as usize].as_ref();
        let unseen_ns = self.unseen.time_ns[group as usize]
            + waiting.map_or(0.0, |it| now.ns_since(&it.last.reading).max(1.0));
        let covered = 1.0 - unseen_ns / now.at_ns.saturating_sub(self.began_ns).max(1) as f64;
        Sampling { exact: unseen_ns == 0.0, covered: (covered.max(0.0) * 1e4).round() / 1e4 }
    }

    fn account(&mut self, share: f64, now: &Reading) {
        let budget_ns = share * now.running_ns_since(&self.last);
        let burst_ns = share * BURST_NS;
        let windowed: [bool; Group::COUNT] = self.windowed.each_ref().map(Option::is_some);
        let is_on = |group: Group| !windowed[group as usize];
        let last = std::mem::replace(&mut self.last, *now);

        let part = if windowed.contains(&true) { SOME_ON_PART } else { ALL_ON_PART };
        let ledger_ns = now.spent_since(&last, |it| is_on(it) && !COUNTED.contains(&it));
        let earned_ns = (part * budget_ns - ledger_ns).max(RARE_PART * budget_ns);
        self.credit_ns +=
            earned_ns - now.spent_since(&last, |it| is_on(it) && COUNTED.contains(&it));
        if self.credit_ns >= burst_ns {
            (self.credit_ns, self.when_full) = (burst_ns, *now);
        }
        for (credit_ns, group) in self.ledger_credit_ns.iter_mut().zip(FOR_LEDGER) {
            let spent_ns = now.spent_since(&last, |it| it == group && is_on(it));
            *credit_ns =
                (LEDGER_BURSTS * burst_ns).min(*credit_ns + LEDGER_PART * budget_ns - spent_ns);
        }
        let (window_part, hunt_part) = self.parts();
        let hunted_ns = now.spent_since(&last, |it| self.is_hunted(it));
        let limit_ns = self.hunt_cost_ns.unwrap_or(0.0);
        self.hunt_credit_ns = limit_ns.min(self.hunt_credit_ns + hunt_part * budget_ns - hunted_ns);
        let earned_ns =
            window_part * budget_ns - now.spent_since(&last, |it| !is_on(it) && !self.is_held(it));
        let limit_ns = if windowed.contains(&true) { WINDOW_PART * burst_ns } else { 0.0 };
        self.window_credit_ns = limit_ns.min(self.window_credit_ns + earned_ns);
    }

    /// For windows, and for hunts.
    fn parts(&self) -> (f64, f64) {
        let hunts =
            self.is_hunting() || self.hunt_cost_ns.is_some() && self.is_windowed(Group::Tensor);
        let (windows, hunts) = if hunts { WINDOW_AND_HUNT_PARTS } else { (WINDOW_PART, 0.0) };
        let left = if self.meetings.due_ns.is_some() { 1.0 - MEETING_CUT } else { 1.0 };
        (left * windows, left * hunts)
    }

    /// A hunt begins as a window that is left open. It may borrow half of its cost, so that the
    /// first comes soon.
    fn update_hunt(&mut self, has_spent: bool, is_attached: bool, now: &Reading) {
        let is_windowed = self.is_windowed(Group::Tensor);
        if let Some((start, _)) = self.hunt.take_if(|_| has_spent || !is_windowed) {
            self.hunt_own_share = estimate::own_share(&start, now, |it| it == Group::Tensor);
        } else if is_attached && is_windowed && self.hunt.is_none() {
            let affordable =
                self.hunt_cost_ns.filter(|&cost_ns| self.hunt_credit_ns >= cost_ns / 2.0);
            self.hunt = affordable.map(|cost_ns| (*now, cost_ns));
        }
    }

    /// The groups that have used up their credit.
    fn overdrawn(&mut self, share: f64, now: &Reading) -> Vec<Group> {
        let mut hot = Vec::new();
        if self.credit_ns < 0.0 {
            let spent = |group| now.spent_since(&self.when_full, |it| it == group);
            let on = || COUNTED.into_iter().filter(|&it| !self.is_windowed(it));
            let most_ns = on().map(spent).fold(0.0, f64::max);
            hot.extend(on().filter(|&it| spent(it) >= ALSO_HOT * most_ns));
            // So that the next call of a group that stays on does not detach it too.
            (self.credit_ns, self.when_full) = (RARE_PART * share * BURST_NS, *now);
        }
        for (credit_ns, group) in self.ledger_credit_ns.iter_mut().zip(FOR_LEDGER) {
            if *credit_ns < 0.0 {
                *credit_ns = 0.0;
                hot.push(group);
            }
        }
        hot
    }

    fn demote(&mut self, hot: &[Group], before: &Reading, now: &Reading) {
        if self.windowed.iter().all(Option::is_none) {
            self.windowed_since_ns = now.at_ns;
        }
        let rates = Rates::between(before, now, |it| hot.contains(&it));
        for &group in hot {
            let share = now.spent_since(before, |it| it == group) / now.ns_since(before).max(1.0);
            let last = LastSeen { reading: *now, rates, carries_on: false };
            self.windowed[group as usize] =
                Some(Windowed { last, share: share.min(1.0), is_fading: false, is_quiet: false });
        }
    }

    fn close_window(&mut self, share: f64, now: &Reading) {
        // If the job hardly ran, the window says nothing.
        let is_telling = |start: &Reading| now.running_ns_since(start) >= MIN_WINDOW_NS / 4.0;
        let Some(start) = self.open.take().filter(is_telling) else { return };
        let rates = Rates::between(&start, now, |it| self.is_windowed(it));
        let carries_on = self.crowd_period_ns(now) > PERIOD_NS.1;
        for (slot, &group) in self.windowed.iter_mut().zip(Group::ALL) {
            let Some(windowed) = slot else { continue };
            self.unseen.bridge(group, &windowed.last, &start, &rates);
            let stands = windowed.last.carries_on && start.at_ns < self.stands_until_ns;
            let rates = if stands { windowed.last.rates } else { rates };
            windowed.last = LastSeen { reading: *now, rates, carries_on };
            let taken =
                now.spent_since(&start, |it| it == group) / now.running_ns_since(&start).max(1.0);
            windowed.is_fading = taken < MEMORY * windowed.share;
            windowed.is_quiet = taken < QUIET * windowed.share;
            windowed.share = taken.min(1.0).max(MEMORY * windowed.share);
            if windowed.share < RARE_PART * share {
                *slot = None;
                self.on_since_ns[group as usize] = now.at_ns;
            }
        }
    }

    fn schedule(&mut self, share: f64, now: &Reading) {
        let lacking_ns = self.window_share() * MIN_WINDOW_NS - self.window_credit_ns;
        let wait_ns = self.period_ns(now).max(lacking_ns / (self.parts().0 * share));
        // At random, so that windows cannot fall in step with the job's own rhythm.
        let jitter = 0.5 + self.random.f64();
        let after = |wait_ns: f64| now.at_ns + ((wait_ns * jitter) as u64).min(3600 * SECOND_NS);
        let windowed = || self.windowed.iter().flatten();
        if !windowed().all(|it| it.last.carries_on) {
            self.stands_until_ns = 0;
        } else if now.at_ns >= self.stands_until_ns {
            self.stands_until_ns = after(self.crowd_period_ns(now));
        }
        let not_before_ns = if windowed().any(|it| it.is_quiet) { 0 } else { self.stands_until_ns };
        self.due_ns = self.has_windows().then_some(after(wait_ns).max(not_before_ns));
    }

    fn period_ns(&self, now: &Reading) -> f64 {
        let elapsed_ns = now.at_ns.saturating_sub(self.windowed_since_ns) as f64;
        let covered = self.parts().0 * self.share.unwrap_or(0.0) / self.window_share();
        // It takes a window to begin a hunt, and several to find that a group has gone quiet.
        let is_urgent = self.is_windowed(Group::Tensor)
            || self.windowed.iter().flatten().any(|it| it.is_fading);
        let slack = if is_urgent { 0.0 } else { covered / WELL_COVERED };
        (elapsed_ns / WINDOWS_SO_FAR).max(slack * PERIOD_NS.1).clamp(PERIOD_NS.0, PERIOD_NS.1)
    }

    /// It grows with the time in windows, so that a short run is still followed.
    fn crowd_period_ns(&self, now: &Reading) -> f64 {
        let elapsed_ns = now.at_ns.saturating_sub(self.windowed_since_ns) as f64;
        (self.crowd.saturating_sub(CROWD.0) as f64 * CROWD.1)
            .min(elapsed_ns.min(MAX_CROWD_PERIOD_NS))
    }

    fn window_share(&self) -> f64 {
        let shares = self
            .detached()
            .into_iter()
            .filter_map(|it| Some(self.windowed[it as usize].as_ref()?.share));
        shares.sum::<f64>().min(1.0)
    }
}
