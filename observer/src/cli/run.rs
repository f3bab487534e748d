//! `run`: start a command and observe its whole life.

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::process::ExitStatusExt,
    time::Duration,
};

use super::{Error, capture, prepare, say, values};
use crate::{
    present::text,
    session::{Session, Signals},
    target::{self, Held, User},
};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    /// End the command once it has made no progress for this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    stall_timeout: Option<Duration>,
    #[command(flatten)]
    prepare: prepare::Arguments,
    #[command(flatten)]
    capture: capture::Arguments,
}

pub(super) fn run(arguments: Arguments) -> Result<u8, Error> {
    let user = User::behind_sudo();
    let signals = Signals::catch()?;
    target::require_own_proc()?;
    let mut settings = arguments.capture.settings(user.as_ref());
    settings.stall_timeout = arguments.stall_timeout;
    settings.preparation = prepare::run(arguments.prepare, user.as_ref(), &signals)?;
    let held = Held::spawn(&arguments.command, user)?;
    let mut session = Session::start(settings, vec![held.pid])?;
    session.observe_held(&held);
    capture::announce(&session, &format!("pid {}", held.pid));
    let mut child = match held.release() {
        Ok(child) => child,
        Err(error) => {
            session.discard();
            return Err(error.into());
        }
    };

    // Whatever becomes of the session, the command runs to its end and its exit code is ours.
    match session.run(&signals, Some(&child)) {
        Ok(reason) => {
            let outcome = session.finish(reason, "run");
            let _ = writeln!(io::stderr(), "\n{}", text::summary(&outcome.summary).trim_end());
            if let Err(error) = &outcome.written {
                say(&format!("error: {error}"));
            }
        }
        Err(error) => {
            drop(session);
            say(&format!("error: observing has stopped: {error}"));
        }
    }
    let status = signals.wait_for(&mut child)?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
