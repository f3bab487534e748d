//! Leak detection against a modelled training loop, which is seen always or only in leak scans.

use std::collections::VecDeque;

use super::*;

const LEAK: SiteId = 1;
const ACTIVATIONS: SiteId = 2;
const HISTORY: SiteId = 3;
const CALL_NS: u64 = 10_000;
const LEAKED_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
struct ModelJob {
    layers: u64,
    leaks: bool,
    /// How many steps' outputs it remembers, in a queue.
    history: usize,
    frees_have_sizes: bool,
    is_leak_scanned: bool,
}

/// The sites that grow after fifteen seconds, with their rate as a share of the leak's.
fn growing(job: ModelJob, seed: u64) -> Vec<(SiteId, f64)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut holdings, mut leak_scans) = (PoolHoldings::default(), LeakScanSchedule::default());
    let (mut now_ns, mut change_ns, mut is_leak_scanning) = (SECOND_NS, SECOND_NS, false);
    if job.is_leak_scanned {
        holdings.set_visibility(Visibility::ShortWindows, 1.0);
    }
    let mut call = |address, bytes, site: Option<SiteId>| {
        now_ns += if job.is_leak_scanned { CALL_NS } else { 50 * CALL_NS };
        if job.is_leak_scanned && now_ns >= change_ns {
            is_leak_scanning = !is_leak_scanning;
            let visibility = if is_leak_scanning {
                Visibility::LeakScan { began_ns: now_ns }
            } else {
                Visibility::ShortWindows
            };
            if let Some(result) = holdings.set_visibility(visibility, 1.0) {
                leak_scans.ended(result, now_ns);
            }
            // A call costs 1.5 us, and leak scans have half of a 1% budget.
            let cost_ns = leak_scans.wanted(u64::MAX).unwrap();
            let wait_ns = if is_leak_scanning {
                cost_ns / 0.15
            } else {
                cost_ns / 0.005 * (0.7 + 0.3 * random.f64())
            };
            change_ns = now_ns + wait_ns as u64;
        }
        match site {
            _ if job.is_leak_scanned && !is_leak_scanning => {}
            Some(site) => holdings.allocate(address, bytes, site, now_ns),
            None => holdings.free(address, if job.frees_have_sizes { bytes } else { 0 }, now_ns),
        }
        if now_ns % SECOND_NS == 0 {
            holdings.age(now_ns);
        }
        now_ns < 16 * SECOND_NS
    };
    let (mut history, mut steps) = (VecDeque::new(), 0);
    loop {
        steps += 1;
        for layer in 0..job.layers {
            call(1 + layer, 1 << 24, Some(ACTIVATIONS));
        }
        if job.leaks {
            call(steps << 32, LEAKED_BYTES, Some(LEAK));
        }
        if job.history > 0 {
            let oldest = (history.len() >= job.history).then(|| history.pop_front().unwrap());
            if let Some(address) = oldest {
                call(address, 512, None);
            }
            history.push_back(oldest.unwrap_or(steps << 16 | 1 << 15));
            call(history[history.len() - 1], 512, Some(HISTORY));
        }
        let in_time = (0..job.layers).rev().filter(|layer| call(1 + layer, 1 << 24, None)).count();
        if in_time == 0 {
            break;
        }
    }
    let true_rate = (LEAKED_BYTES * steps) as f64 / 15.0;
    holdings
        .sites()
        .filter_map(|(site, _, growth)| Some((site, growth?.bytes_per_second as f64 / true_rate)))
        .collect()
}

fn jobs(leaks: bool) -> impl Iterator<Item = (ModelJob, u64)> {
    (0..24).map(move |seed| {
        // Where frees have no size, a long queue in a job of long steps can pass for a leak.
        let (layers, queue) = [(20, 200), (200, 50), (800, 4)][seed % 3];
        let history = [0, queue][seed / 3 % 2];
        let job = ModelJob {
            layers,
            leaks,
            history,
            frees_have_sizes: seed / 6 % 2 == 0,
            is_leak_scanned: seed % 3 > 0 || seed >= 6,
        };
        (job, seed as u64)
    })
}

#[test]
fn the_leaking_site_is_confirmed_and_no_other() {
    for (job, seed) in jobs(true) {
        let found = growing(job, seed);
        assert!(matches!(found[..], [(LEAK, 0.5..2.0)]), "seed {seed}: {found:?}");
    }
}

#[test]
fn activations_and_a_bounded_queue_are_never_confirmed() {
    for (job, seed) in jobs(false).step_by(2) {
        assert_eq!(growing(job, seed), [], "seed {seed}");
    }
}

#[test]
fn a_step_longer_than_every_leak_scan_confirms_no_healthy_site() {
    let job = ModelJob {
        layers: 20_000,
        leaks: false,
        history: 0,
        frees_have_sizes: true,
        is_leak_scanned: true,
    };
    for seed in 0..4 {
        assert_eq!(growing(job, seed), [], "seed {seed}");
    }
}
