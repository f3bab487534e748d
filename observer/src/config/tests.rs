use std::fs;
use std::time::Duration;

use clap::Parser;
use observer_capture::agent::AgentConfig;
use observer_host::target::{Invocation, ProcessOrigin};

use super::*;
use crate::{Arguments, CliCommand};

const SHIPPED: &str = include_str!("../../deploy/config.toml");

/// In an error, the file is `FILE`.
fn config(text: impl AsRef<[u8]>, options: &str) -> Result<AgentConfig, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap();
    let words = ["stormlog-observe", "agent", "--config", path].into_iter();
    match Arguments::parse_from(words.chain(options.split_whitespace())).command {
        Some(CliCommand::Agent(arguments)) => {
            arguments.config().map_err(|error| error.replace(path, "FILE"))
        }
        _ => unreachable!("the command is agent"),
    }
}

/// Everything that a file can set.
fn described(text: impl AsRef<[u8]>, options: &str) -> String {
    let AgentConfig { enabled, max_jobs, rules, listen, settings, .. } =
        config(text, options).unwrap();
    let limits = (settings.limits.max_bytes, settings.limits.max_age);
    let capture = (settings.out, limits, settings.interval, settings.probes, settings.naming);
    format!("{:#?}", (enabled, max_jobs, rules, listen, capture))
}

#[test]
fn the_shipped_file_shows_every_setting_with_its_default() {
    let lines = SHIPPED.lines().map(|line| {
        line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line).to_owned()
            + "\n"
    });
    let uncommented: String = lines.collect();
    let defaults = described("", "--out /var/lib/stormlog-observe");
    assert_eq!(described(SHIPPED, ""), defaults);
    assert_eq!(described(&uncommented, ""), defaults);
    for key in SETTINGS {
        assert!(uncommented.contains(&format!("\n{key} = ")), "the file lacks {key}");
        let manual = include_str!("../../../docs/reference/configuration.md");
        assert!(manual.contains(&format!("`{key}`")), "the docs lack {key}");
    }
}

const FILE: &str = "max_jobs = 3\nlisten = '127.0.0.2:1'\nout = 'o'\nmax-size = '1GB'\nmax_age = '90s'\n\
    interval = 0.5\nbudget = '2%'\napi = 'driver'\nnode_root = '/proc'\njob_id = 7\nrun_id = 'r'\n\
    [labels]\nrelease = 1.10\n";
const OPTIONS: &str = "--max-jobs 3 --listen 127.0.0.2:1 --out o --max-size 1GB --max-age 90s \
    --interval 0.5 --budget 2% --api driver --node-root /proc --job-id 7 --run-id r --label release=1.10";

#[test]
fn a_key_means_what_its_option_does() {
    assert_eq!(described(FILE, ""), described("", OPTIONS));
    assert_eq!(described("no_ebpf = true", ""), described("", "--no-ebpf"));
    assert!(!config("enabled = false", "").unwrap().enabled);
}

#[test]
fn an_option_wins_even_when_it_gives_the_default() {
    let options = "--max-jobs 128 --listen 127.0.0.1:2 --out stormlog-out --max-size 4GiB \
        --max-age 30days --interval 100ms --budget 1% --api auto --node-root / \
        --label job_id=8 --run-id s --label release=2";
    assert_eq!(described(FILE, options), described("", options));
    let settings = config(FILE, "--label team=a").unwrap().settings;
    let labels = settings.naming.names(&ProcessOrigin::default(), &Invocation::default()).labels;
    assert_eq!((labels.len(), settings.interval), (2, Duration::from_millis(500)));
}

#[test]
fn a_file_from_windows_reads_the_same() {
    let saved = format!("\u{feff}{}", FILE.replace('\n', " \r\n\r\n"));
    assert_eq!(described(saved, ""), described(FILE, ""));
    assert_eq!(described("\u{feff}", ""), described("", ""));
}

#[test]
fn a_mistake_is_one_line_with_its_place_and_cause() {
    for (text, start) in [
        ("\n\nmax_job = 1", "FILE:3: max_job: unknown key; the keys here are enabled, max_jobs, "),
        ("\n[rules]\na = 1", "FILE:2: rules: unknown key"),
        (
            "[include]\nmonitors = true",
            "FILE:2: include.monitors: unknown key; the keys here are cg",
        ),
        ("enabled = 'no'", "FILE:1: enabled: expected true or false, not text"),
        ("out = 5", "FILE:1: out: expected text in quotes, not a number"),
        ("labels = ['a=b']", "FILE:1: labels: expected a table, [labels], not a list"),
        ("[[exclude]]", "FILE:1: exclude: expected a table, [exclude], not a list"),
        ("\r\ninterval = '1h'", "FILE:2: interval: `1h`: expected 10ms to 60s"),
        ("max_jobs = 0", "FILE:1: max_jobs: `0`: expected 1 to 1024"),
        ("node_root = '/no/such'", "FILE:1: node_root: `/no/such`: "),
        ("max_age = '1h'\nmax-age = '2h'", "FILE:2: max-age: it is set twice"),
        ("max_age = 30", "FILE:1: max_age: `30`: it needs a unit, as in 30days or 12h"),
        ("\ninterval = 100ms", "FILE:2: "),
        ("[labels]\nlisten = 9477", "FILE:2: labels.listen: this is a setting; move it above"),
        ("[variables]\nusers = ['ci']", "FILE:2: variables.users: this is a rule; put [include]"),
        ("[variables]\nteam = 'HF_TOKEN'", "FILE:2: variables.team: `HF_TOKEN`: it is named like"),
        ("[exclude]\nusers = [0,\n'no one']", "FILE:3: exclude.users: `no one`: this node has no"),
        ("[exclude]\ncommands = '*.py'", "FILE:2: exclude.commands: `*.py`: it is not a regular"),
        ("[exclude]\ncgroups = ['']", "FILE:2: exclude.cgroups: ``: it is blank"),
    ] {
        let message = config(text, "").err().unwrap();
        assert!(message.starts_with(start) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn what_is_no_small_utf8_file_is_refused_by_its_cause() {
    let wide = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [wide("\u{feff}enabled = true"), wide("enabled = true"), b"# J\xf6rg".into()] {
        assert!(config(bytes, "").err().unwrap().ends_with("save it as UTF-8"));
    }
    assert!(config("\n".repeat(1 << 20), "").err().unwrap().contains("larger than 256 KiB"));
    assert!(config(format!("a = {}", "[".repeat(100_000)), "").is_err());

    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
    let missing = folder.path().join("none");
    for (path, cause) in [(folder.path(), "a folder"), (&pipe, "a pipe"), (&missing, "No such")] {
        assert!(ConfigFile::read(path, None).err().unwrap().contains(cause), "{cause}");
    }
}
