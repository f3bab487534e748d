//! A process's device variables as they are now. `/proc/PID/environ` has only those of its exec,
//! and Ray, notebooks and many scripts choose their GPUs later.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use observer_model::Pid;

use super::identity::device_variables;
use super::{Invocation, Mapping, Mappings, ProcView};
use crate::elf::Elf;
use crate::text::c_text;
use crate::timeout::{BlockingResource, with_timeout};

/// Kubernetes adds several for each service of a namespace.
const MAX_VARIABLES: usize = 8192;
/// Room for a name and sixteen UUIDs.
const MAX_ENTRY_BYTES: usize = 1088;
/// Files that are searched: the program, and the C library.
const MAX_FILES: usize = 4;

/// `None` for a process that has gone, is linked statically, or may not be read.
pub fn current_device_variables(pid: Pid) -> Option<BTreeMap<String, String>> {
    let view = ProcView::live(pid)?;
    let environ = environ_address(view)?;
    let read_all = move || {
        let memory = File::open(view.path("mem"))?;
        Ok(entries(environ, |address, bytes| memory.read_at(bytes, address).ok()))
    };
    let environment = with_timeout(BlockingResource::Memory(view.tid), read_all).ok()??;
    Some(device_variables(&Invocation { environment, ..Invocation::default() }))
}

/// A program that mentions `environ` has a copy, which the C library then uses in place of its own.
fn environ_address(view: ProcView) -> Option<u64> {
    let (mappings, program) = (Mappings::read(view).ok()?, view.path("exe").read_link().ok()?);
    let program = program.to_string_lossy();
    let is_program = |mapping: &&Mapping| program.trim_end_matches(" (deleted)") == &*mapping.path;
    let is_libc = |mapping: &&Mapping| {
        ["libc.so", "libc-2.", "ld-musl-"].iter().any(|name| mapping.file_name().starts_with(name))
    };
    let files = mappings.files().filter(is_program).chain(mappings.files().filter(is_libc));
    files.take(MAX_FILES).find_map(|mapping| {
        let elf = Elf::parse(mapping.open(view).ok()?).ok()?;
        let address = elf.exports(["__environ", "environ"]).into_iter().flatten().next()?;
        Some(address.wrapping_add(mapping.range.start).wrapping_sub(elf.address_at(0)?))
    })
}

/// The strings of the null-ended list that the pointer at `environ` leads to. All of them or none,
/// since a variable that is missing means something too.
fn entries(environ: u64, read: impl Fn(u64, &mut [u8]) -> Option<usize>) -> Option<Vec<String>> {
    let pointer_at = |address| {
        let mut bytes = [0; 8];
        (read(address, &mut bytes)? == bytes.len()).then(|| u64::from_ne_bytes(bytes))
    };
    let (list, mut entries) = (pointer_at(environ)?, Vec::new());
    for slot in (list..u64::MAX).step_by(8).take(MAX_VARIABLES) {
        let address = pointer_at(slot)?;
        if address == 0 {
            return Some(entries);
        }
        let mut bytes = [0; MAX_ENTRY_BYTES];
        read(address, &mut bytes)?;
        entries.push(c_text(&bytes));
    }
    None
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use observer_model::testing::Damage;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn variables_that_were_set_or_removed_after_exec_are_seen() {
        let program = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; \
                       del os.environ['HIP_VISIBLE_DEVICES']; print(flush=True); input()";
        let mut python = Command::new("python3");
        python.args(["-c", program]).env("HIP_VISIBLE_DEVICES", "0");
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let variables = current_device_variables(Pid(child.id()));
        child.kill().and_then(|()| child.wait()).unwrap();
        let variables = variables.unwrap();
        assert_eq!(variables["CUDA_VISIBLE_DEVICES"], "1");
        assert!(!variables.contains_key("HIP_VISIBLE_DEVICES"));
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn damaged_memory_gives_a_bounded_list_or_none(damage in Damage::several()) {
            let entries_in = |memory: &[u8]| entries(0, |address, bytes| {
                std::io::Read::read(&mut memory.get(address as usize..)?, bytes).ok()
            });
            let mut memory = [8u64, 32, 36, 0].map(u64::to_ne_bytes).concat();
            memory.extend(b"A=1\0B=2\0");
            prop_assert_eq!(entries_in(&memory).unwrap(), ["A=1", "B=2"]);
            for change in &damage {
                change.apply(&mut memory);
            }
            prop_assert!(entries_in(&memory).is_none_or(|entries| entries.len() <= memory.len() / 8));
        }
    }
}
