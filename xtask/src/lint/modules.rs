//! A crate's modules and the paths that each names, read from its source. Tests are left out.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

/// The segments of a path. Those of a module start below the crate's root.
pub type Segments = Vec<String>;

/// A re-export of a re-export is followed this far.
const MAX_HOPS: usize = 8;

#[derive(Default)]
struct Module {
    /// What each `use` brings into scope, by its name here.
    imports: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// The items that it defines.
    items: Vec<String>,
    /// The paths in its code that have several segments.
    paths: Vec<Segments>,
    children: Vec<String>,
}

#[derive(Default)]
pub struct Modules(BTreeMap<Segments, Module>);

impl Modules {
    /// `read` gives the text of a file under the crate's `src`.
    pub fn parse(read: impl Fn(&Path) -> Option<String>) -> Result<Self> {
        let (mut modules, mut left) = (Self::default(), vec![Segments::new()]);
        while let Some(at) = left.pop() {
            let stem = at.join("/");
            let files = ["lib.rs".to_owned(), format!("{stem}.rs"), format!("{stem}/mod.rs")];
            let mut files = files.iter().skip(usize::from(!at.is_empty()));
            let text = files.find_map(|file| read(Path::new(file)));
            let text = text.with_context(|| format!("the module `{stem}` has no file"))?;
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&text).with_context(|| stem.clone())?);
            left.extend(module.children.iter().map(|child| joined(&at, child)));
            modules.0.insert(at, module);
        }
        Ok(modules)
    }

    /// Each module, with a module of the same crate that defines something it names.
    pub fn uses(&self) -> impl Iterator<Item = (&Segments, Segments)> {
        self.0.iter().flat_map(move |(user, module)| {
            let named = module.imports.values().chain(&module.globs).chain(&module.paths);
            named.filter_map(move |path| Some((user, self.resolve(user, path, MAX_HOPS)?)))
        })
    }

    fn resolve(&self, from: &Segments, path: &[String], hops: usize) -> Option<Segments> {
        let (mut at, hops) = (from.clone(), hops.checked_sub(1)?);
        for (index, segment) in path.iter().enumerate() {
            let module = &self.0[&at];
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => _ = at.pop(),
                "self" => {}
                _ if module.children.contains(segment) => at.push(segment.clone()),
                _ if module.items.contains(segment) => break,
                _ => {
                    if let Some(imported) = module.imports.get(segment) {
                        return self.resolve(&at, &[imported, &path[index + 1..]].concat(), hops);
                    }
                    let through = |glob: &Segments| [glob, &path[index..]].concat();
                    let mut globs = module.globs.iter();
                    return globs.find_map(|glob| self.resolve(&at, &through(glob), hops));
                }
            }
        }
        Some(at)
    }
}

fn joined(path: &[String], last: &impl ToString) -> Segments {
    [path, &[last.to_string()]].concat()
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string().contains("test"))
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        match tree {
            UseTree::Path(path) => self.add_use(&joined(prefix, &path.ident), &path.tree),
            UseTree::Name(name) => {
                let path = joined(prefix, &name.ident);
                let known_as = path.iter().rfind(|segment| *segment != "self").cloned();
                self.imports.insert(known_as.unwrap_or_default(), path);
            }
            UseTree::Rename(rename) => {
                self.imports.insert(rename.rename.to_string(), joined(prefix, &rename.ident));
            }
            UseTree::Glob(_) => self.globs.push(prefix.into()),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix, tree);
                }
            }
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let defined = match item {
            Item::Mod(module) => {
                if module.content.is_none() && !is_for_tests(&module.attrs) {
                    self.children.push(module.ident.to_string());
                }
                return;
            }
            Item::Use(import) if is_for_tests(&import.attrs) => return,
            Item::Use(import) => return self.add_use(&[], &import.tree),
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            _ => None,
        };
        self.items.extend(defined.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|part| part.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}
