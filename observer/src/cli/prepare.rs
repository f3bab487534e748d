//! What `run` does to the machine before it starts the command.

use super::Error;
use crate::{
    session::{Preparation, Signals},
    target::User,
};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {}

pub(super) fn run(_: Arguments, _: Option<&User>, _: &Signals) -> Result<Preparation, Error> {
    Ok(Preparation::default())
}
