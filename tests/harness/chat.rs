//! The scripted inference server.

use std::process::Command;

use super::{Running, TestBed, source};

pub fn chat_server(options: &str) -> Vec<String> {
    let program = ["python3".into(), "-B".into(), source("workloads/chat_server.py")];
    program.into_iter().chain(options.split_whitespace().map(String::from)).collect()
}

impl TestBed {
    pub fn server(&self, options: &str, words: &[String]) -> Command {
        let mut command = self.observer(&format!("serve --json {options} --"));
        command.args(words).env_remove("OPENAI_API_KEY");
        command
    }

    /// With its host and port.
    pub fn start_chat_server(&self, options: &str) -> (Running, String) {
        let server = self.start(&chat_server(options));
        let port = server.said().split_whitespace().last().unwrap().to_owned();
        (server, format!("127.0.0.1:{port}"))
    }
}
