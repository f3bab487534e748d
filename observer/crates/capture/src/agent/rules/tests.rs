use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

/// A hybrid machine's mounts in a folder, whose path takes the place of `@`.
struct MountFixture(TempDir, HierarchyMounts);

impl MountFixture {
    fn new(top: &str, init: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        for folder in ["cpu,cpuacct/jobs/a", "unified/system.slice", "systemd/jobs"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        fs::write(root.path().join("unified/cgroup.procs"), "").unwrap();
        symlink("cpu,cpuacct", root.path().join("cpu")).unwrap();
        let table = format!(
            "1 0 0:1 / @ rw - tmpfs tmpfs rw\n\
             2 1 0:2 {top} @/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
             3 1 0:3 {top} @/systemd rw - cgroup cgroup rw,xattr,name=systemd\n\
             4 1 0:4 {top} @/unified rw - cgroup2 cgroup2 rw,nsdelegate\n"
        );
        let table = table.replace('@', root.path().canonicalize().unwrap().to_str().unwrap());
        Self(root, HierarchyMounts::new(observer_host::mounts::parse(&table), init))
    }

    fn existing(&self, text: &str) -> Result<CgroupSubtree, String> {
        self.1.existing(&text.replace('@', self.0.path().to_str().unwrap()))
    }

    fn pattern(&self, text: &str) -> Result<CgroupSubtree, String> {
        self.1.pattern(&text.replace('@', self.0.path().to_str().unwrap()))
    }
}

#[track_caller]
fn assert_holds(subtree: Result<CgroupSubtree, String>, inside: &[&str], outside: &[&str]) {
    let subtree = subtree.unwrap();
    assert_eq!(inside.iter().find(|cgroups| !subtree.holds(cgroups)), None, "{subtree:?}");
    assert_eq!(outside.iter().find(|cgroups| subtree.holds(cgroups)), None, "{subtree:?}");
}

#[test]
fn a_directory_stands_for_whole_names_in_its_own_hierarchy() {
    let machine = MountFixture::new("/", "0::/init.scope");
    let inside = ["0::/\n2:cpu,cpuacct:/jobs", "2:cpu,cpuacct:/jobs/a:b/c"];
    let outside =
        ["2:cpu,cpuacct:/jobs2", "2:cpu,cpuacct:/x/jobs", "0::/jobs", "1:cpuset:/jobs", ""];
    for text in ["@/cpu,cpuacct/jobs", "@/cpu/jobs/", "@/cpu//jobs/a/.."] {
        assert_holds(machine.existing(text), &inside, &outside);
    }
    assert_holds(machine.existing("@/systemd/jobs"), &["1:name=systemd:/jobs"], &inside);
    assert_holds(machine.existing("@/unified"), &["0::/", "0::/..a"], &["0::/../a", "1:cpu:/"]);
}

#[test]
fn a_path_as_proc_shows_it_stands_for_any_hierarchy() {
    let machine = MountFixture::new("/", "");
    for text in ["/jobs", "/jobs/", "jobs"] {
        assert_holds(machine.existing(text), &["0::/jobs/b", "3:pids:/jobs"], &["0::/x/jobs"]);
    }
}

#[test]
fn a_mount_of_one_cgroup_gives_the_paths_below_that() {
    let machine = MountFixture::new(r"/docker/a\134x2db", "");
    let path = r"0::/docker/a\x2db/system.slice";
    assert_holds(machine.existing("@/unified/system.slice"), &[path], &["0::/system.slice"]);
    assert_holds(machine.existing(&path[3..]), &[path], &["0::/system.slice"]);
}

#[test]
fn a_scope_that_does_not_exist_is_refused() {
    let machine = MountFixture::new("/", "");
    for text in ["/job", "/j*", "@/cpu/none", "@", "@/unified/cgroup.procs", "/../systemd", "/etc"]
    {
        assert!(machine.existing(text).unwrap_err().contains("no such cgroup"), "{text}");
    }
    assert_eq!(machine.existing(" ").unwrap_err(), "it is blank");
}

#[test]
fn a_rules_cgroup_need_not_exist_and_may_hold_wildcards() {
    let machine = MountFixture::new("/", "");
    let (job, other) = ("2:cpu,cpuacct:/slurm_n1/uid_7/job_1", "2:cpu,cpuacct:/slurm/x/uid_77");
    for text in ["/slurm*/uid_7", "@/cpu/*/uid_7/", "uid_7", "uid_*/job_*"] {
        assert_holds(machine.pattern(text), &[job], &[other]);
    }
    assert_holds(machine.pattern("/a.b"), &["0::/a.b"], &["0::/axb"]);
}

#[test]
fn in_a_cgroup_namespace_a_rule_that_could_never_match_is_refused() {
    let machine = MountFixture::new("/../..", "0::/../../init.scope");
    for text in ["/system.slice", "@/unified/system.slice"] {
        assert!(machine.pattern(text).unwrap_err().contains("cgroup namespace"), "{text}");
    }
    let inside = ["0::/../../system.slice/a"];
    assert_holds(machine.pattern("system.slice"), &inside, &["0::/"]);
    assert_holds(machine.existing("/../../system.slice"), &inside, &["0::/system.slice"]);
}

/// Leading words with `=` are variables, and the next is the program.
fn verdict(rules: &AgentRules, uid: u32, line: &str, is_descendant: bool) -> &'static str {
    let words = line.split(' ').map(String::from);
    let (environment, arguments): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
    let program = arguments[0].replace('+', " ").into();
    let invocation = Invocation { program, arguments, environment, ..Invocation::default() };
    let cgroups = format!("0::/users/u{uid}/job");
    let origin = ProcessOrigin { real_uid: Some(uid), cgroups, ..ProcessOrigin::default() };
    rules.refusal(&origin, &invocation, is_descendant).map_or("observed", |refusal| refusal.name())
}

#[test]
fn any_entry_includes_and_exclusion_wins() {
    let mut rules = AgentRules::default();
    rules.include.add_user("root", Path::new("/")).unwrap();
    rules.include.add_cgroup("users/u7").unwrap();
    rules.include.add_command(r"python train\.py").unwrap();
    rules.exclude.add_user("9", Path::new("/")).unwrap();
    rules.exclude.add_command("--private$").unwrap();
    for (uid, line, alone, as_descendant) in [
        (0, "a", "observed", "observed"),
        (7, "a", "observed", "observed"),
        (8, "/bin/python train.py", "observed", "observed"),
        (8, "a", "not_included", "observed"),
        (9, "/bin/python train.py", "excluded", "excluded"),
        (7, "a --private", "excluded", "excluded"),
    ] {
        let verdicts = [false, true].map(|is_descendant| verdict(&rules, uid, line, is_descendant));
        assert_eq!(verdicts, [alone, as_descendant], "{uid} {line}");
    }
}

#[test]
fn a_job_opts_out_in_any_usual_spelling() {
    let said = |spelling| {
        verdict(&AgentRules::default(), 0, &format!("STORMLOG_OBSERVE={spelling} a"), true)
    };
    assert_eq!(["0", "off", "False", "NO\r"].map(said), ["opted_out"; 4]);
    assert_eq!(["1", "on", "", "nothing"].map(said), ["observed"; 4]);
}

#[test]
fn monitors_are_left_out_unless_asked_for() {
    let all = AgentRules { observes_monitors: true, ..AgentRules::default() };
    for line in [
        "/usr/bin/nvidia-smi -l",
        "/usr/bin/nv-hostengine+(deleted)",
        "/usr/bin/python3.12 -u /opt/rocm/bin/amd-smi monitor",
        "/usr/bin/stormlog-observe run",
    ] {
        let verdicts = [&AgentRules::default(), &all].map(|rules| verdict(rules, 0, line, false));
        assert_eq!(verdicts, ["monitor", "observed"], "{line}");
    }
    for line in ["/bin/python train.py nvidia-smi", "/opt/nvidia-smi/train", "/bin/python"] {
        assert_eq!(verdict(&AgentRules::default(), 0, line, false), "observed", "{line}");
    }
}
