//! `completions` and `man`: what a package installs beside the binary.

mod pages;

use std::path::PathBuf;
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::roff::{Roff, bold, roman};

use self::pages::{ManPage, PAGES};
use super::{Arguments, Error, print};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Completions {
    /// The shell that will read it
    #[arg(value_enum)]
    shell: Shell,
}

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Man {
    /// Where to write a page for each command
    #[arg(value_name = "DIR")]
    dir: PathBuf,
}

const NAME: &str = env!("CARGO_PKG_NAME");

pub(super) fn completions(arguments: &Completions) -> Result<u8, Error> {
    // The generators would offer hidden commands and options too.
    let all = Arguments::command();
    let mut shown = Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().filter(|argument| !argument.is_hide_set()))
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()));
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut shown, NAME, &mut script);
    // For bash, clap_complete spells the hyphen of our name in two ways, so no command would match.
    let script = String::from_utf8_lossy(&script);
    print(&script.replace(&NAME.replace('-', "__subcmd__"), &NAME.replace('-', "__")))?;
    Ok(0)
}

pub(super) fn man(arguments: &Man) -> Result<u8, Error> {
    let mut program = Arguments::command().disable_help_subcommand(true);
    program.build();
    for page in PAGES {
        let command = program.find_subcommand(page.command).unwrap_or(&program);
        let path = arguments.dir.join(format!("{}.1", page.name()));
        fs::write(&path, page.render(command)?).map_err(|cause| {
            io::Error::other(format!("cannot write {}: {cause}", path.display()))
        })?;
    }
    Ok(0)
}

impl ManPage {
    fn name(&self) -> String {
        format!("{NAME}-{}", self.command).trim_end_matches('-').into()
    }

    fn render(&self, command: &Command) -> io::Result<Vec<u8>> {
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        let description = format!("{about}.\n\n{}", self.paragraphs.join("\n\n"));
        let typed = command.get_bin_name().unwrap_or(NAME);
        let usage = Vec::from_iter(self.forms.iter().map(|form| format!("{typed} {form}")));
        let mut text = Vec::new();
        clap_mangen::Man::new(
            command.clone().long_about(description).override_usage(usage.join("\n")),
        )
        .title(self.name().to_uppercase())
        // An empty date would let the fields after it move up.
        .date("\"\"")
        .source(format!("{NAME} {}", env!("CARGO_PKG_VERSION")))
        .render(&mut text)?;

        let mut roff = Roff::new();
        let sections =
            [("EXIT STATUS", self.exit_codes), ("FILES", self.files), ("EXAMPLES", self.examples)];
        for (heading, entries) in sections.into_iter().filter(|(_, entries)| !entries.is_empty()) {
            roff.control("SH", [heading]);
            for &(term, meaning) in entries {
                roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
            }
        }
        roff.control("SH", ["SEE ALSO"]);
        if !self.command.is_empty() {
            roff.text([bold(NAME), roman("(1)")]).control("PP", []);
        }
        roff.text([roman(format!("The manual in /usr/share/doc/{NAME}/docs/"))]);
        roff.to_writer(&mut text)?;
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_a_page() {
        let program = Arguments::command();
        let shown = program.get_subcommands().filter(|command| !command.is_hide_set());
        let pages = Vec::from_iter(PAGES[1..].iter().map(|page| page.command));
        assert_eq!(pages, Vec::from_iter(shown.map(Command::get_name)));
    }
}
