//! How an exit, a failed call and a device's event are told.

use observer_model::DeviceEventKind;
use observer_model::units::{bytes, number};

use super::summary::{DeviceEventSummary, ExitSummary, FailedCall};

impl ExitSummary {
    pub fn in_words(&self) -> String {
        match (self.signal, self.code) {
            _ if self.is_oom_kill() => "killed by the kernel for lack of host memory".into(),
            (Some(signal), _) => match signal_name(signal) {
                Some(name) => format!("killed by {name}"),
                None => format!("killed by signal {signal}"),
            },
            (None, Some(code)) => format!("exited with code {code}"),
            (None, None) => "exited, with an unknown code".into(),
        }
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

impl FailedCall {
    pub fn in_words(&self) -> String {
        let size = self.requested_bytes.map(|n| format!(" of {}", bytes(n))).unwrap_or_default();
        let times = if self.recorded > 1 {
            format!(" {}+ times", number(self.recorded))
        } else {
            "".into()
        };
        let cause = match self.error {
            Some(error) => format!("{error} (code {})", self.code),
            None => format!("code {}", self.code),
        };
        format!("{}{size} failed{times}: {cause}", self.function)
    }
}

impl DeviceEventSummary {
    pub fn in_words(&self) -> String {
        let what = match (self.kind, self.code) {
            (DeviceEventKind::Xid, Some(code)) if self.kind.is_program_error(self.code) => {
                format!(
                    "the driver reported Xid {code}, which a program causes and is no fault of the GPU"
                )
            }
            (DeviceEventKind::Xid, Some(code)) => format!("the driver reported Xid {code}"),
            (DeviceEventKind::Xid, None) => "the driver reported an Xid".into(),
            (DeviceEventKind::EccCorrected, _) => "corrected ECC error".into(),
            (DeviceEventKind::EccUncorrected, _) => "uncorrected ECC error".into(),
            (DeviceEventKind::Lost, _) => "the device was lost".into(),
        };
        if self.count > 1 { format!("{what}, the first of {}", number(self.count)) } else { what }
    }
}
