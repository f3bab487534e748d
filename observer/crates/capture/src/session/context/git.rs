//! The commit that a directory has checked out, read from git's own files. Running git there would
//! run whatever the directory's configuration names.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use observer_host::target::ProcView;
use observer_model::Checkout;

/// A path, or the name of a reference.
const MAX_LINE_BYTES: u64 = 4096;
/// About half a million references.
const MAX_PACKED_BYTES: u64 = 32 << 20;
/// A process can be in a directory of any depth.
const MAX_LEVELS: usize = 64;

/// The innermost checkout that holds `directory`.
pub(super) fn find(view: ProcView, directory: &Path) -> Option<Checkout> {
    directory.ancestors().take(MAX_LEVELS).find_map(|top| at(view, top))
}

fn at(view: ProcView, top: &Path) -> Option<Checkout> {
    let first_line = |path: &Path| lines(view, path, MAX_LINE_BYTES)?.next();
    // In a worktree or a submodule, this is a file that names the folder.
    let folder = match first_line(&top.join(".git")) {
        Some(line) => top.join(line.strip_prefix("gitdir:")?.trim()),
        None => top.join(".git"),
    };
    let head = first_line(&folder.join("HEAD"))?;
    let path = top.to_string_lossy().into_owned();
    let Some(reference) = head.strip_prefix("ref:").map(str::trim) else {
        return Some(Checkout { path, commit: Some(commit(&head)?), branch: None });
    };
    // No branch can have this name. It is there when references are in a binary table.
    let branch = reference.strip_prefix("refs/heads/").filter(|&branch| branch != ".invalid");
    let shared = folder.join(first_line(&folder.join("commondir")).unwrap_or_default());
    let packed = || {
        lines(view, &shared.join("packed-refs"), MAX_PACKED_BYTES)?
            .find_map(|line| commit(line.strip_suffix(reference)?.strip_suffix(' ')?))
    };
    let commit = branch.and_then(|_| match first_line(&shared.join(reference)) {
        Some(line) => commit(&line),
        None => packed(),
    });
    Some(Checkout { path, commit, branch: branch.map(String::from) })
}

fn lines(view: ProcView, path: &Path, limit: u64) -> Option<impl Iterator<Item = String> + use<>> {
    let mut reader = BufReader::new(view.open_file(path).ok()?.take(limit));
    Some(std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
        (length > 0).then(|| String::from_utf8_lossy(&line).trim().into())
    }))
}

/// SHA-1 or SHA-256.
fn commit(text: &str) -> Option<String> {
    let is_hash =
        matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash.then(|| text.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use observer_model::Pid;
    use proptest::prelude::*;

    use super::*;

    const HASH: &str = "0123456789abcdef0123456789abcdef01234567";
    const ON_MAIN: (&str, &str) = ("job/.git/HEAD", "ref: refs/heads/main\n");

    /// The commit and branch of `job/src`, among these files. `#` stands for the hash.
    fn found(files: &[(&str, &str)]) -> (Option<String>, Option<String>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace('#', HASH)).unwrap();
        }
        let view = ProcView::main_thread(Pid(std::process::id()));
        let checkout = find(view, &root.path().join("job/src")).unwrap();
        assert_eq!(Path::new(&checkout.path), root.path().join("job"));
        (checkout.commit, checkout.branch)
    }

    #[test]
    fn every_layout_gives_the_commit() {
        let stale = format!("{} refs/heads/main\n", "f".repeat(40));
        let packed =
            format!("{} refs/remotes/refs/heads/main\n# refs/heads/main\n", "f".repeat(40));
        for files in [
            &[ON_MAIN, ("job/.git/refs/heads/main", "#\r\n"), ("job/.git/packed-refs", &stale)][..],
            &[ON_MAIN, ("job/.git/packed-refs", &packed)],
            &[
                ("job/.git", "gitdir: ../first/.git/worktrees/job\n"),
                ("first/.git/worktrees/job/HEAD", ON_MAIN.1),
                ("first/.git/worktrees/job/commondir", "../..\n"),
                ("first/.git/refs/heads/main", "#\n"),
            ],
        ] {
            assert_eq!(found(files), (Some(HASH.into()), Some("main".into())), "{files:?}");
        }
        assert_eq!(found(&[("job/.git/HEAD", "#\n")]), (Some(HASH.into()), None));
    }

    #[test]
    fn what_is_no_hash_is_not_taken_for_a_commit() {
        assert_eq!(found(&[ON_MAIN]), (None, Some("main".into())));
        assert_eq!(found(&[ON_MAIN, ("job/.git/refs/heads/main", "root:x:0:0\n")]).0, None);
        assert_eq!(found(&[("job/.git/HEAD", "ref: refs/heads/.invalid\n")]), (None, None));
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn whatever_a_reference_holds_only_a_hash_is_a_commit(text in "[0-9a-g]{39,41}|.{0,50}") {
            let (commit, _) = found(&[ON_MAIN, ("job/.git/refs/heads/main", &text)]);
            let is_hash = |commit: &String| commit.chars().all(|digit| digit.is_ascii_hexdigit());
            prop_assert!(commit.as_ref().is_none_or(|commit| commit.len() >= 40 && is_hash(commit)));
        }
    }
}
