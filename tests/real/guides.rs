//! Follows each guide of the manual as a reader would: as an ordinary user with sudo, in one shell.

mod page;
mod reader;

use std::collections::BTreeSet;
use std::fs;

use self::page::Page;
use self::reader::Reader;
use crate::harness::source;

/// One test for each page under `docs/`, and the list of those pages.
macro_rules! guides {
    ($($test:ident: $page:literal on $machine:ident,)*) => {
        const FOLLOWED: &[&str] = &[$($page),*];
        $(
            #[test]
            fn $test() {
                follow($page, &Reader::$machine());
            }
        )*
    };
}

guides! {
    the_first_session_goes_as_written: "first-session.md" on without_gpu,
    the_leak_guide_goes_as_written: "guides/leak.md" on without_gpu,
    the_oom_guide_goes_as_written: "guides/oom.md" on without_gpu,
    the_slow_job_guide_goes_as_written: "guides/slow-job.md" on without_gpu,
    the_hang_guide_goes_as_written: "guides/hang.md" on without_gpu,
    the_inference_guide_goes_as_written: "guides/inference.md" on without_gpu,
    the_comparison_guide_goes_as_written: "guides/comparison.md" on without_gpu,
    the_cluster_guide_goes_as_written: "guides/cluster.md" on simulated_gpu,
}

fn follow(name: &str, reader: &Reader) {
    let page = Page::parse(&fs::read_to_string(source(&format!("../docs/{name}"))).unwrap());
    let mut outcomes = reader.run(page.commands()).into_iter();
    for example in &page.examples {
        let mut printed = String::new();
        for (command, outcome) in example.commands.iter().zip(&mut outcomes) {
            // With `--nocapture`, this is the output to quote when a guide changes.
            println!("$ {}\n{}", command.line, outcome.printed);
            assert_eq!(outcome.exit_code, Some(command.exit_code), "{name}: {}", command.line);
            printed += &outcome.printed;
        }
        for quote in &example.quotes {
            if let Some(passage) = page::first_missing_passage(quote, &printed) {
                panic!("{name} quotes this:\n{passage}\n\nBut its commands printed:\n{printed}");
            }
        }
    }
}

#[test]
fn every_guide_has_a_test() {
    let mut pages = BTreeSet::from(["first-session.md".to_owned()]);
    for entry in fs::read_dir(source("../docs/guides")).unwrap() {
        pages.insert(format!("guides/{}", entry.unwrap().file_name().display()));
    }
    assert_eq!(pages, FOLLOWED.iter().map(|&page| page.to_owned()).collect());
}
