//! The pairs of commands to compare, and the file that lists them.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use observer_host::target::Caller;
use serde::Deserialize;

/// Far more than could be run.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CommandPair {
    pub name: Option<String>,
    pub a: String,
    pub b: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CasesFile {
    case: Vec<CommandPair>,
}

pub(super) fn read(path: &Path) -> Result<Vec<CommandPair>, String> {
    let (name, mut text) = (path.display(), String::new());
    let decode =
        |file| DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let read = File::open(path)
        .and_then(|file| decode(file).take(MAX_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|cause| format!("cannot read {name}: {cause}"))? as u64 > MAX_BYTES {
        return Err(format!("{name} is larger than {} MiB", MAX_BYTES >> 20));
    }
    let CasesFile { case: mut cases } = toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("{name}:{}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    for (case, number) in cases.iter_mut().zip(1..) {
        case.name.get_or_insert(format!("{number}"));
    }
    if cases.is_empty() { Err(format!("{name} has no [[case]]")) } else { Ok(cases) }
}

/// Splits a command into words. It gets a shell only if it needs one, so that the probes are in
/// place before its first instruction.
pub(super) fn words(command: &str) -> Vec<OsString> {
    let is_program = |name: &String| {
        !name.contains('=')
            && (name.contains('/') || Caller::get().find_program(name.as_ref()).is_ok())
    };
    let is_plain = !command.contains(|character| "$`|&;<>(){}*?[~#!\n".contains(character));
    let words =
        shlex::split(command).filter(|words| is_plain && words.first().is_some_and(is_program));
    let words = words.unwrap_or_else(|| ["/bin/sh", "-c", command].map(String::from).into());
    words.into_iter().map(Into::into).collect()
}

/// The command without its secrets.
pub(super) fn shown(command: &str) -> String {
    observer_model::secrets::redact(&shlex::split(command).unwrap_or_else(|| vec![command.into()]))
}
