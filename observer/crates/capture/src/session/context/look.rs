//! One look at the job's processes, and what it adds to the context.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use observer_host::target::{Credentials, Invocation, Mappings, User, View};
use observer_model::{Context, HashedFile, Pid};

use super::storage::Mounts;
use super::{git, libraries, program};

/// Each is several times what a large job has.
const MAX_VARIABLES: usize = 128;
const MAX_LIBRARIES: usize = 32;
const MAX_MOUNTS: usize = 16;

pub(super) struct Knowledge {
    context: Context,
    /// The root's working directory, program and script when they were last read.
    directory: PathBuf,
    program: PathBuf,
    script: Option<PathBuf>,
    root_variables: Option<BTreeMap<String, String>>,
    /// What launchers and scripts set for their children.
    other_variables: BTreeMap<String, String>,
}

/// What `/proc` says of one process.
struct Seen {
    view: View,
    invocation: Invocation,
    /// `None` for a command that has not started.
    mapped: Option<BTreeSet<String>>,
    mounts: Mounts,
    rights: Rights,
}

/// With which the files that a process names are opened.
enum Rights {
    Ours,
    Lent(Credentials),
    Unknown,
}

impl Rights {
    /// What cannot be read with them stays unknown.
    fn within(&self, work: impl FnOnce() + Send) {
        match self {
            Self::Ours => work(),
            Self::Lent(credentials) => _ = credentials.lend(work),
            Self::Unknown => {}
        }
    }
}

impl Seen {
    fn of(pid: Pid) -> Option<Self> {
        let view = View::live(pid)?;
        let rights = Credentials::of(view).map_or(Rights::Unknown, Rights::Lent);
        let mapped = Mappings::read(view).ok();
        Some(Self {
            view,
            invocation: Invocation::of(view),
            mapped: mapped.map(|all| all.files().map(|it| it.path.to_string()).collect()),
            mounts: Mounts::of(view),
            rights,
        })
    }
}

impl Knowledge {
    pub fn new(context: Context) -> Self {
        let (directory, program, script, root_variables, other_variables) = Default::default();
        Self { context, directory, program, script, root_variables, other_variables }
    }

    /// A command that we are about to start sees the files that we see.
    pub fn of_command(
        &mut self,
        command: &Invocation,
        user: Option<User>,
        publish: &dyn Fn(&Context),
    ) {
        let view = View::main_thread(Pid(std::process::id()));
        let (invocation, mounts) = (command.clone(), Mounts::of(view));
        let rights = user.map_or(Rights::Ours, |it| Rights::Lent((&it).into()));
        self.learn(Some(Seen { view, invocation, mapped: None, mounts, rights }), &[], publish);
    }

    pub fn of_processes(&mut self, root: Option<Pid>, others: &[Pid], publish: &dyn Fn(&Context)) {
        let others: Vec<_> = others.iter().filter_map(|&pid| Seen::of(pid)).collect();
        self.learn(root.and_then(Seen::of), &others, publish);
    }

    /// Publishes before each step that could take long.
    fn learn(&mut self, root: Option<Seen>, others: &[Seen], publish: &dyn Fn(&Context)) {
        self.add_variables(root.as_ref(), others);
        publish(&self.context);
        // The job chooses these paths, so they are opened with no more rights than it has.
        for seen in others.iter().chain(&root) {
            seen.rights.within(|| self.add_libraries(seen));
            self.add_storage(seen);
        }
        if let Some(root) = root {
            root.rights.within(|| self.add_checkout(&root));
            publish(&self.context);
            root.rights.within(|| self.add_program(&root));
        }
        publish(&self.context);
    }

    fn add_variables(&mut self, root: Option<&Seen>, others: &[Seen]) {
        if let Some(variables) = root.and_then(|it| it.invocation.relevant_variables()) {
            self.root_variables = Some(variables);
        }
        for (name, value) in
            others.iter().filter_map(|it| it.invocation.relevant_variables()).flatten()
        {
            // One too many, so that the cut shows.
            if self.other_variables.len() <= MAX_VARIABLES {
                self.other_variables.entry(name).or_insert(value);
            }
        }
        if self.root_variables.is_some() || !self.other_variables.is_empty() {
            let mut all = self.other_variables.clone();
            all.extend(self.root_variables.clone().unwrap_or_default());
            if all.len() > MAX_VARIABLES {
                self.context.truncated.insert("variables".into());
            }
            self.context.variables = Some(all.into_iter().take(MAX_VARIABLES).collect());
        }
    }

    fn add_libraries(&mut self, seen: &Seen) {
        let Some(mapped) = &seen.mapped else { return };
        let known = self.context.library_versions.get_or_insert_default();
        for (path, kind) in mapped.iter().filter_map(|it| Some((it, libraries::kind_of(it)?))) {
            if known.iter().any(|it| it.path == *path) {
                continue;
            } else if known.len() == MAX_LIBRARIES {
                self.context.truncated.insert("library_versions".into());
            } else {
                known.push(kind.describe(seen.view, path));
            }
        }
        known.sort_by(|a, b| a.name.cmp(&b.name));
    }

    fn add_storage(&mut self, seen: &Seen) {
        let mapped = seen.mapped.iter().flatten().map(Path::new);
        for mount in seen.mounts.holding([&*seen.invocation.directory].into_iter().chain(mapped)) {
            let known = self.context.storage.get_or_insert_default();
            if known.iter().any(|it| mount.is(it)) {
                continue;
            } else if known.len() == MAX_MOUNTS {
                self.context.truncated.insert("storage".into());
            } else {
                known.push(mount.describe());
            }
        }
    }

    /// Only when the directory changes, so that a commit made during the run is not the run's.
    fn add_checkout(&mut self, root: &Seen) {
        let directory = &root.invocation.directory;
        if directory.is_absolute() && *directory != self.directory {
            self.directory.clone_from(directory);
            let is_known = |path: &str| self.context.git.as_ref().is_some_and(|it| it.path == path);
            if let Some(found) = git::find(root.view, directory).filter(|it| !is_known(&it.path)) {
                self.context.git = Some(found);
            }
        }
    }

    fn add_program(&mut self, Seen { view, invocation, mapped, .. }: &Seen) {
        let has_execed = invocation.program.is_absolute() && invocation.program != self.program;
        if has_execed {
            self.program.clone_from(&invocation.program);
            let file = match mapped {
                Some(_) => view.open_link("exe"),
                None => view.open_file(&self.program),
            };
            let (path, sha256) = (shown(&self.program), file.ok().and_then(program::sha256));
            self.context.executable = Some(HashedFile { path, sha256 });
            (self.script, self.context.script) = (None, None);
        }
        let script = program::script_of(invocation);
        if script != self.script
            && let Some(path) = script.as_ref().map(|it| invocation.directory.join(it))
            && let Ok(file) = view.open_file(&path)
        {
            self.script = script;
            let (path, sha256) = (shown(&path), program::sha256(file));
            self.context.script = Some(HashedFile { path, sha256 });
        }
    }
}

/// Without the `.` parts.
fn shown(path: &Path) -> String {
    path.components().collect::<PathBuf>().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_command(command: &Invocation) -> Context {
        let mut knowledge = Knowledge::new(Context::default());
        knowledge.of_command(command, None, &|_| {});
        knowledge.context
    }

    #[test]
    fn a_command_is_known_before_it_starts_but_for_its_libraries() {
        let folder = tempfile::tempdir().unwrap();
        let [program, script] = ["python3", "job.py"].map(|name| folder.path().join(name));
        std::fs::write(&program, "").unwrap();
        std::fs::write(&script, "abc").unwrap();
        let arguments = vec!["python3".into(), "./job.py".into()];
        let directory = folder.path().into();
        let context =
            of_command(&Invocation { program, arguments, directory, ..Default::default() });
        assert!(context.executable.unwrap().sha256.unwrap().starts_with("e3b0c442"));
        let HashedFile { path, sha256 } = context.script.unwrap();
        assert!(Path::new(&path) == script && sha256.unwrap().starts_with("ba7816bf"));
        assert_eq!((context.library_versions, context.variables), (None, None));
    }

    #[test]
    fn a_huge_environment_is_cut_and_says_so() {
        let environment = (0..200).map(|it| format!("NCCL_{it}={}", "€".repeat(2000))).collect();
        let context = of_command(&Invocation { environment, ..Default::default() });
        let variables = context.variables.unwrap();
        assert_eq!(variables.len(), MAX_VARIABLES);
        assert_eq!(variables["NCCL_0"], "€".repeat(170) + "...");
        assert_eq!(context.truncated, ["variables".into()].into());
    }
}
