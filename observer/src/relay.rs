//! `relay`: the process that `run --mark` starts for each output stream. It is not for users.

use observer_capture::markers::relay;
use observer_capture::markers::relay::MarkRule;

use super::Error;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    #[arg(long, value_name = "UID,GID", value_delimiter = ',')]
    user: Vec<u32>,
    rules: Vec<MarkRule>,
}

pub(super) fn run(Arguments { user, rules }: Arguments) -> Result<u8, Error> {
    relay::serve(rules, user.first_chunk().map(|&[uid, gid]| (uid, gid)))?;
    Ok(0)
}
