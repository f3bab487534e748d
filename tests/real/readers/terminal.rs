//! `top` in a real terminal.

use rustix::process::{Pid, Signal, kill_process};

use super::{demo, leaking_line};
use crate::harness::*;

/// A tmux server of the test's own, 80 by 24, which runs `top` and then says how that ended.
struct Terminal<'a>(&'a TestBed);

impl<'a> Terminal<'a> {
    fn top(bed: &'a TestBed, arguments: &str) -> Self {
        let top = format!("sh -c 'echo $$ > pid; exec {} top {arguments}'", OBSERVER.display());
        let line =
            format!("{top}; echo ended with $?; stty -a | grep -ow -- '-\\?icanon'; sleep 600");
        let terminal = Self(bed);
        terminal.tmux(&["new-session", "-d", "-x80", "-y24", &line]);
        terminal
    }

    fn tmux(&self, words: &[&str]) -> String {
        RunOutput::of(self.0.command(&["tmux", "-u", "-f/dev/null", "-Stmux"]).args(words))
            .ok()
            .stdout
    }

    fn shows(&self, texts: &[&str]) {
        eventually(&format!("top shows {texts:?}"), || {
            let screen = self.tmux(&["capture-pane", "-p"]);
            texts.iter().all(|text| screen.contains(text))
        });
    }

    fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        let _ = self.0.command(&["tmux", "-Stmux", "kill-server"]).status();
    }
}

#[test]
fn top_shows_a_saved_session_and_gives_the_terminal_back_when_it_is_killed() {
    let bed = demo();
    let terminal = Terminal::top(&bed, "");
    terminal.shows(&["completed", "ran out of memory", "traced allocations", "launches", "█", "✕"]);
    terminal.press("4");
    terminal.shows(&[&format!("demo.c:{} in log_output", leaking_line())]);
    let pid = std::fs::read_to_string(bed.path("pid")).unwrap().trim().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM).unwrap();
    terminal.shows(&["ended with 0\nicanon"]);
}

#[test]
fn top_follows_a_live_process_and_leaves_it_running() {
    let bed = TestBed::new();
    let mut job =
        bed.start(&script(&["load", "ready", "alloc a 1G", "ready", "alloc b 2G", "ready"]));
    let terminal = Terminal::top(&bed, &format!("--pid {}", job.pid()));
    terminal.shows(&["running"]);
    for level in ["1.0 GiB", "3.0 GiB"] {
        job.step();
        terminal.shows(&["traced allocations", level]);
    }
    terminal.press("q");
    terminal.shows(&["the session is in", "ended with 0\nicanon"]);
    assert_eq!(bed.payload()["status"], "completed");
    job.finish().ok();
}
