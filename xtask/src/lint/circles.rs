//! No two modules of a crate import each other, unless one holds the other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use super::modules::Modules;

pub fn check(sh: &Shell) -> Result<()> {
    let mut count = 0;
    for package in sh.read_dir("observer/crates")?.into_iter().chain([PathBuf::from("observer")]) {
        let modules = Modules::parse(|file| sh.read_file(package.join("src").join(file)).ok());
        for circle in circles(&modules.with_context(|| package.display().to_string())?) {
            eprintln!("{}: these modules import each other: {circle}", package.display());
            count += 1;
        }
    }
    ensure!(count == 0, "{count} import circles");
    Ok(())
}

/// A module stands for all that it holds, so a circle is always one of siblings.
fn circles(modules: &Modules) -> BTreeSet<String> {
    let mut imports = BTreeMap::<String, BTreeSet<String>>::new();
    for (user, used) in modules.uses() {
        if let Some(fork) = user.iter().zip(&used).position(|(left, right)| left != right) {
            imports.entry(user[..=fork].join("::")).or_default().insert(used[..=fork].join("::"));
        }
    }
    let reached_from = |start: &String| {
        let (mut reached, mut left) = (BTreeSet::new(), vec![start.clone()]);
        while let Some(module) = left.pop() {
            let next = imports.get(&module).into_iter().flatten();
            left.extend(next.filter(|&used| reached.insert(used.clone())).cloned());
        }
        reached
    };
    let mut circles = BTreeSet::new();
    for module in imports.keys() {
        let mut members = reached_from(module);
        members.retain(|other| reached_from(other).contains(module));
        if !members.is_empty() {
            circles.insert(Vec::from_iter(members).join(", "));
        }
    }
    circles
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[(&str, &str)]) -> Vec<String> {
        let modules = Modules::parse(|path| {
            files.iter().find(|(name, _)| path == *name).map(|(_, text)| (*text).to_owned())
        });
        circles(&modules.unwrap()).into_iter().collect()
    }

    #[test]
    fn a_circle_is_found_through_re_exports_globs_and_children() {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; pub use a::A; pub use c::*;"),
            ("a.rs", "pub struct A(crate::b::inner::B);"),
            ("b/mod.rs", "pub mod inner;"),
            ("b/inner.rs", "use crate::{self as root, C}; pub struct B(C);"),
            ("c.rs", "use super::A; pub struct C(Box<A>);"),
        ];
        assert_eq!(found(&files), ["a, b, c"]);
    }

    #[test]
    fn a_parent_and_its_child_and_tests_make_no_circle() {
        let files = [
            ("lib.rs", "mod a; mod b; #[cfg(test)] mod absent; pub struct Root(a::A);"),
            ("a.rs", "use super::Root; use crate::b::B; use std::fmt; pub struct A(B);"),
            ("b.rs", "pub struct B; #[cfg(test)] mod tests { use crate::a::A; }"),
        ];
        assert_eq!(found(&files), [""; 0]);
    }
}
