//! The links between the pages of the manual.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

use crate::harness::{files_under, source};

fn pages() -> Vec<PathBuf> {
    let mut files = files_under(source("../docs"));
    files.extend(["../README.md", "../CHANGELOG.md"].map(|name| source(name).into()));
    files.retain(|file| file.extension().is_some_and(|extension| extension == "md"));
    files
}

/// A page's text without its fenced blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn relative_links(page: &Path) -> Vec<String> {
    let (link, text) = (Regex::new(r"\]\(([^)\s]+)\)").unwrap(), prose(page));
    let targets = link.captures_iter(&text).map(|found| found[1].to_owned());
    targets.filter(|target| !target.contains("://")).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for line in prose(page).lines().filter(|line| line.starts_with('#')) {
        let mut name = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        name.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let (mut anchor, mut repeats) = (name.clone(), 0);
        while !anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{name}-{repeats}");
        }
    }
    anchors
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages() {
        for link in relative_links(&page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn the_index_links_to_every_page() {
    let docs = PathBuf::from(source("../docs"));
    let links = relative_links(&docs.join("README.md"));
    assert!(!links.is_empty());
    for page in pages() {
        if let Ok(name) = page.strip_prefix(&docs) {
            let is_listed = links.iter().any(|link| Path::new(link) == name);
            assert!(is_listed || name == "README.md", "docs/README.md lacks {}", name.display());
        }
    }
}
