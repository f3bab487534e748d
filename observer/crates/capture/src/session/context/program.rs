//! Which program and script a process runs, and their hashes.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use observer_host::target::Invocation;
use sha2::{Digest, Sha256};

/// Under a second of a core. Reading more would disturb the start that is being observed.
const MAX_BYTES: u64 = 256 << 20;
/// Without the version that may end the name.
const INTERPRETERS: [&str; 6] = ["python", "pypy", "sh", "bash", "dash", "zsh"];

pub(super) fn sha256(file: File) -> Option<String> {
    let size = Some(file.metadata().ok()?.len()).filter(|&size| size <= MAX_BYTES)?;
    let (mut reader, mut hash) =
        (BufReader::with_capacity(64 << 10, file.take(size)), Sha256::new());
    while let chunk @ [_, ..] = reader.fill_buf().ok()? {
        hash.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Some(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// The file that an interpreter was given. Behind a launcher such as torchrun, it is the job's own.
pub(super) fn script_of(invocation: &Invocation) -> Option<PathBuf> {
    let name = invocation.program.file_name()?.to_str()?;
    let name = name.split(|character: char| !character.is_ascii_alphabetic()).next()?;
    let arguments = invocation.arguments.get(1..).filter(|_| INTERPRETERS.contains(&name))?;
    let is_operand = |word: &&String| !word.starts_with('-');
    let has_option = |letter| {
        let mut options = arguments.iter().take_while(|word| !is_operand(word));
        options.any(|option| !option.starts_with("--") && option.contains(letter))
    };
    let mut operands = arguments.iter().filter(is_operand);
    let first = operands.clone().next().filter(|_| !has_option('m'));
    let by_ending = operands.find(|operand| operand.ends_with(".py") || operand.ends_with(".sh"));
    by_ending.or(first).filter(|_| !has_option('c')).map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    #[test]
    fn a_hash_is_the_published_one_and_a_huge_file_has_none() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[b'a'; 1_000_000]).unwrap();
        file.rewind().unwrap();
        assert_eq!(
            sha256(file.try_clone().unwrap()).unwrap(),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"
        );
        file.set_len(MAX_BYTES + 1).unwrap();
        assert_eq!(sha256(file), None);
    }

    #[test]
    fn the_script_is_the_jobs_own() {
        for (line, script) in [
            ("python3.12 -u -X dev train.py --config base.py", Some("train.py")),
            ("python3 /bin/torchrun --nproc-per-node 8 train.py", Some("train.py")),
            ("python3 -m torch.distributed.run train.py", Some("train.py")),
            ("python3 /bin/vllm serve", Some("/bin/vllm")),
            ("python3 -m vllm", None),
            ("bash -ec job.sh", None),
            ("dash ./job -c", Some("./job")),
            ("shuf data.py", None),
            ("python", None),
        ] {
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            let program = format!("/usr/bin/{}", arguments[0]).into();
            let invocation = Invocation { program, arguments, ..Invocation::default() };
            assert_eq!(script_of(&invocation), script.map(PathBuf::from), "{line}");
        }
    }
}
