//! What went wrong in the job, which a reader wants before anything else.

use super::page::Page;
use crate::analysis::Summary;
use crate::analysis::summary::{DeviceEvent, Exit, FailedCall, Process};
use crate::record::DeviceEventKind;
use crate::units::{bytes, duration, number};

const ROWS: usize = 12;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    // The gravest are chosen, and then told in order: the first is the likeliest cause of the rest.
    let mut moments = moments(summary);
    let chosen = moments.len().min(ROWS);
    moments[..chosen].sort();
    let moments = moments.into_iter().map(|(at_ns, who, what)| {
        let since_start_ns = at_ns.saturating_sub(summary.session.start_ns.unwrap_or(0));
        (who, format!("{what}, at {}", duration(since_start_ns)))
    });

    page.section("What went wrong");
    page.first_rows(ROWS, moments.collect());
}

/// When, to whom and what, the gravest kinds first.
fn moments(summary: &Summary) -> Vec<(u64, String, String)> {
    let mut moments = Vec::new();
    for device in &summary.devices {
        let who = || format!("GPU {}", device.index);
        moments.extend(device.events.iter().map(|e| (e.first_ns, who(), device_event(e))));
    }

    let who = |process: &Process| format!("pid {}", process.pid);
    let mut deaths: Vec<_> = (summary.processes.iter().filter(|process| died(process)))
        .filter_map(|p| Some((p.end_ns.or(summary.session.end_ns)?, who(p), ending(p.exit?))))
        .collect();
    deaths.sort();
    moments.append(&mut deaths);

    for process in &summary.processes {
        let calls = process.gpu.failed_calls.iter().flatten();
        moments.extend(calls.map(|call| (call.last_ns, who(process), failure(call))));
    }
    moments
}

/// A small child that fails is everyday business for a shell script, so it does not count.
fn died(process: &Process) -> bool {
    let matters = process.root || process.leads_rank || process.gpu.active;
    process.exit.is_some_and(|exit| exit.is_oom_kill() || (matters && exit.is_failure()))
}

pub(super) fn ending(exit: Exit) -> String {
    match (exit.signal, exit.code) {
        _ if exit.is_oom_kill() => "killed by the kernel for lack of host memory".into(),
        (Some(signal), _) => match signal_name(signal) {
            Some(name) => format!("killed by {name}"),
            None => format!("killed by signal {signal}"),
        },
        (None, Some(code)) => format!("exited with code {code}"),
        (None, None) => "exited, with an unknown code".into(),
    }
}

fn signal_name(signal: i32) -> Option<&'static str> {
    Some(match signal {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGTERM => "SIGTERM",
        _ => return None,
    })
}

fn failure(call: &FailedCall) -> String {
    let size = call.requested_bytes.map(|n| format!(" of {}", bytes(n))).unwrap_or_default();
    let times =
        if call.recorded > 1 { format!(" {}+ times", number(call.recorded)) } else { "".into() };
    let cause = match call.error {
        Some(error) => format!("{error} (code {})", call.code),
        None => format!("code {}", call.code),
    };
    format!("{}{size} failed{times}: {cause}", call.function)
}

fn device_event(event: &DeviceEvent) -> String {
    let what = match (event.kind, event.code) {
        (DeviceEventKind::Xid, Some(code)) => format!("the driver reported Xid {code}"),
        (DeviceEventKind::Xid, None) => "the driver reported an Xid".into(),
        (DeviceEventKind::EccCorrected, _) => "corrected ECC error".into(),
        (DeviceEventKind::EccUncorrected, _) => "uncorrected ECC error".into(),
        (DeviceEventKind::Lost, _) => "the device was lost".into(),
    };
    if event.count > 1 { format!("{what}, the first of {}", number(event.count)) } else { what }
}
