//! The agent beside a file system that hangs, and beside a tool that checkpoints jobs.

use std::ffi::CString;
use std::fs;
use std::os::fd::AsRawFd;

use crate::harness::*;

/// A FUSE mount whose server never answers.
struct HungMount {
    path: CString,
    _server: fs::File,
}

impl HungMount {
    fn at(path: &str) -> Self {
        fs::create_dir(path).unwrap();
        let server = fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", server.as_raw_fd());
        let [path, options] = [path, &options].map(|text| CString::new(text).unwrap());
        // SAFETY: the strings outlive the call.
        let result = unsafe {
            libc::mount(
                c"hung".as_ptr(),
                path.as_ptr(),
                c"fuse".as_ptr(),
                0,
                options.as_ptr().cast(),
            )
        };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
        Self { path, _server: server }
    }
}

impl Drop for HungMount {
    fn drop(&mut self) {
        // SAFETY: the string outlives the call.
        unsafe { libc::umount2(self.path.as_ptr(), libc::MNT_DETACH | libc::MNT_FORCE) };
    }
}

#[test]
fn a_job_that_names_a_file_system_that_hangs_holds_up_no_other() {
    let node = TestNode::new(TestBed::new());
    let mut agent = node.agent("");
    let healthy =
        node.job(&mut agent, script(&["load", "ready", "alloc a 1M", "launch 3", "tally"]));
    let mount = HungMount::at(&node.path("hung"));
    let words = workload(&format!("patches {}/libcuda.so.1 ready", node.path("hung")));
    let naming = Running::until("ready", &mut node.job_command(words));
    let tally = healthy.finish().ok().json();
    assert_totals(&node.reports(1)[0]["payload"], &tally);
    agent.wait_for("finished");
    drop((mount, naming));
    agent.terminate();
}

#[test]
fn where_jobs_are_checkpointed_the_agent_only_polls_unless_it_is_told_to_probe() {
    let bed = TestBed::new();
    fs::write(bed.path("cuda-checkpoint"), "").unwrap();
    fs::write(bed.path("probe.toml"), "no_ebpf = false").unwrap();
    let path = format!("{}:{}", bed.path(""), std::env::var("PATH").unwrap());
    let node = TestNode::new(bed.with("PATH", &path));
    let mut agent = node.agent("");
    assert!(agent.said().contains("cuda-checkpoint is installed"), "{}", agent.said());
    node.job(&mut agent, script(&["alloc a 1M", "ready"])).finish().ok();
    assert!(agent.kernel_objects().is_empty());
    assert_eq!(node.reports(1)[0]["payload"]["coverage"]["ebpf"], false);
    agent.terminate();
    for options in ["--ebpf", "--config probe.toml"] {
        let agent = node.agent(options);
        assert!(!agent.kernel_objects().is_empty(), "{options}");
        agent.terminate();
    }
}
