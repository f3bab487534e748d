//! Reading the kernel's small text files, and picking single figures out of them.
//!
//! The procfs crate parses `stat`, `io`, `diskstats`, pressure and mount lines. It has no parser
//! for cgroup or sysfs files, and it refuses a whole `meminfo` or `status` that lacks one key. It also
//! cuts a thread's name at its first colon. So files of `key value` lines are searched here.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

/// More than `mountinfo` on a busy Kubernetes node, which is the largest file that we read whole.
const MAX_FILE_BYTES: usize = 8 << 20;

/// More CPUs than Linux supports, so that a corrupt list cannot make a huge one.
const MAX_LIST_ENTRIES: usize = 1 << 14;

pub(crate) const KIB: u64 = 1024;

/// Names in these files can hold any bytes. This spares the `statx` of [`fs::read`].
pub(crate) fn try_read(path: impl AsRef<Path>) -> io::Result<String> {
    let mut file = File::open(path)?;
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    while bytes.len() < MAX_FILE_BYTES {
        match file.read(&mut chunk) {
            Ok(0) => break,
            Ok(count) => bytes.extend_from_slice(&chunk[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// Empty when it cannot be read, so that each figure in it comes out as `None`.
pub(crate) fn read(path: impl AsRef<Path>) -> String {
    try_read(path).unwrap_or_default()
}

/// A file that holds one value.
pub(crate) fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    Some(read(path).trim()).filter(|text| !text.is_empty())?.parse().ok()
}

/// The rest of the line that begins `key value` or `key: value`.
pub(crate) fn line<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix([':', ' '])?.trim()))
}

/// The first number on that line.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    numbers(line(text, key)?).next()
}

pub(crate) fn kib_field(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.checked_mul(KIB)
}

/// The words at the start of `text`, for as long as they are numbers.
pub(crate) fn numbers(text: &str) -> impl Iterator<Item = u64> {
    text.split_ascii_whitespace().map_while(|word| word.parse().ok())
}

/// The sum of the figures that there are, if any.
pub(crate) fn sum(figures: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    figures.into_iter().flatten().reduce(u64::saturating_add)
}

/// The members of a list such as `0-3,8`.
pub(crate) fn list(text: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().take(MAX_LIST_ENTRIES).collect()
}

/// The names in a directory, sorted. Empty when it cannot be read.
pub(crate) fn names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_unstable();
    names
}

/// The numbers of the entries named `prefix` and a number, sorted.
pub(crate) fn numbered(directory: impl AsRef<Path>, prefix: &str) -> Vec<u32> {
    let number = |name: &String| name.strip_prefix(prefix)?.parse().ok();
    let mut numbers: Vec<_> = names(directory).iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// A name that the target chose, made safe for a terminal.
pub(crate) fn replace_controls(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}

pub(crate) fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// The text before the first NUL.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use observer_model::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_key_is_not_mistaken_for_a_longer_one(key in "[a-z]{1,6}", value: u64, other: u64) {
            let text = format!("{key}_total {other}\nx{key} {other}\n{key}:\t {value} kB\n");
            prop_assert_eq!(field(&text, &key), Some(value));
        }

        #[test]
        fn any_list_is_bounded(text in "([0-9]{1,10}[-,x]){0,6}[0-9]{1,10}") {
            prop_assert!(list(&text).len() <= MAX_LIST_ENTRIES);
        }
    }
}
