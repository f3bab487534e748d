//! The ranks side by side.

use observer_analysis::Summary;
use observer_analysis::summary::{HostClock, RankSummary};
use observer_model::units::{bytes, count, duration, if_any, number, percent};

use super::TextPage;

const SHOWN: usize = 16;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let Some(ranks) = &summary.ranks else { return };
    if ranks.members.len() < 2 && ranks.members.iter().all(|member| member.collectives.is_none()) {
        return;
    }
    page.section("Ranks");
    let mut members: Vec<_> = ranks.members.iter().collect();
    if members.len() > SHOWN {
        members.sort_by(|a, b| b.lost_share.unwrap_or(0.0).total_cmp(&a.lost_share.unwrap_or(0.0)));
    }
    let has_hosts = ranks.clocks.len() > 1;
    let rows = members.iter().map(|rank| (format!("rank {}", rank.rank), member(rank, has_hosts)));
    page.first_rows(SHOWN, rows.collect());
    page.first_rows(
        SHOWN,
        ranks.clocks.iter().skip(1).map(|host_clock| ("Clock".into(), clock(host_clock))).collect(),
    );
    for note in &ranks.notes {
        page.row("Note", [Some(note.clone())]);
    }
    let unseen =
        "these are times on the host: they show neither kernel durations nor time on the wire";
    page.row("Limits", [if_any(ranks.matched_rounds, |_| unseen.into())]);
}

fn member(member: &RankSummary, has_hosts: bool) -> String {
    let host = member.host.as_ref().filter(|_| has_hosts).map(|host| format!(" on {host}"));
    let collectives = member.collectives.map(|collectives| {
        let (mark, size) = (
            if collectives.exact { "" } else { "~" },
            if_any(collectives.bytes, |size| format!(" of {}", bytes(size))),
        );
        format!("{mark}{}{}", count(collectives.count, "collective"), size.unwrap_or_default())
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
        member.gpu_wait_share.map(|share| format!("waits for its GPU {}", percent(share))),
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
