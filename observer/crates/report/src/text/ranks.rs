//! The ranks side by side.

use observer_analysis::Summary;
use observer_analysis::summary::{HostClock, RankSummary};
use observer_model::units::{bytes, count, duration, if_any, number, percent};

use super::TextPage;

const SHOWN: usize = 16;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let Some(ranks) = &summary.ranks else { return };
    if ranks.members.len() < 2 && ranks.members.iter().all(|it| it.collectives.is_none()) {
        return;
    }
    page.section("Ranks");
    let mut members: Vec<_> = ranks.members.iter().collect();
    if members.len() > SHOWN {
        members.sort_by(|a, b| b.lost_share.unwrap_or(0.0).total_cmp(&a.lost_share.unwrap_or(0.0)));
    }
    let has_hosts = ranks.clocks.len() > 1;
    let rows = members.iter().map(|it| (format!("rank {}", it.rank), member(it, has_hosts)));
    page.first_rows(SHOWN, rows.collect());
    page.first_rows(
        SHOWN,
        ranks.clocks.iter().skip(1).map(|it| ("Clock".into(), clock(it))).collect(),
    );
    for note in &ranks.notes {
        page.row("Note", [Some(note.clone())]);
    }
    let unseen =
        "these are times on the host: they show neither kernel durations nor time on the wire";
    page.row("Limits", [if_any(ranks.matched_rounds, |_| unseen.into())]);
}

fn member(member: &RankSummary, has_hosts: bool) -> String {
    let host = member.host.as_ref().filter(|_| has_hosts).map(|it| format!(" on {it}"));
    let collectives = member.collectives.map(|it| {
        let (mark, size) =
            (if it.exact { "" } else { "~" }, if_any(it.bytes, |n| format!(" of {}", bytes(n))));
        format!("{mark}{}{}", count(it.count, "collective"), size.unwrap_or_default())
    });
    let late = if_any(member.matched_rounds, |rounds| match member.late_ns {
        Some(ns) => format!(
            "{} late for {} of {}",
            duration(ns),
            number(member.late_rounds),
            number(rounds)
        ),
        None => "never late".into(),
    });
    let facts = [
        Some(format!("pid {}{}", member.pid, host.unwrap_or_default())),
        collectives,
        late,
        member.gpu_wait_share.map(|it| format!("waits for its GPU {}", percent(it))),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn clock(clock: &HostClock) -> String {
    let host = clock.host.as_deref().unwrap_or("an unknown host");
    match clock.offset_ns.zip(clock.uncertainty_ns) {
        Some((offset_ns, uncertainty_ns)) => format!(
            "{host} is {} {}, give or take {}",
            duration(offset_ns.unsigned_abs()),
            if offset_ns < 0 { "behind" } else { "ahead" },
            duration(uncertainty_ns),
        ),
        None => format!(
            "{host} shares too few collectives to set its clock by, which is taken as it is"
        ),
    }
}
