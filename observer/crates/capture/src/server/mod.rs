//! What a server's command says of it: its engine, its container and its ports.

mod container;
mod log;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use observer_load::Engine;
use observer_model::Pid;
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

pub use self::container::ServerContainer;
pub use self::log::ServerLog;

pub struct ServerLaunch {
    /// With any option that we have added.
    pub command: Vec<OsString>,
    pub engine: Option<&'static Engine>,
    pub container: Option<ServerContainer>,
    /// The port that the server is expected to open, if its command or its engine tells.
    pub port: Option<u16>,
}

impl ServerLaunch {
    pub fn new(mut command: Vec<OsString>) -> Self {
        let words = Vec::from_iter(command.iter().map(|word| word.to_string_lossy().into_owned()));
        let engine = Engine::of_command(&words);
        let split =
            Vec::from_iter(words.iter().flat_map(|word| word.split_whitespace()).map(String::from));
        let named = values(&split, &["--port"]).last().and_then(|port| port.parse().ok());
        let port = named.or(engine.and_then(|engine| engine.port)).filter(|&port| port != 0);
        Self { container: ServerContainer::of(&split, &mut command), command, engine, port }
    }

    /// Only the server's own ports count, so that another program on the same port gets no load.
    pub fn listeners(&self, pids: impl Iterator<Item = Pid>) -> Vec<SocketAddr> {
        let published = self.container.iter().flat_map(ServerContainer::published);
        let mut found = BTreeSet::from_iter(published.map(|mapping| (mapping.1, mapping.0)));
        if found.is_empty() {
            let inodes: BTreeSet<_> = pids.flat_map(sockets).collect();
            // This is the table of our own network namespace, so it holds only ports that we can
            // reach.
            let table = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
            let own = table.filter(|socket| {
                socket.state == TcpState::Listen && inodes.contains(&socket.inode)
            });
            found.extend(own.map(|socket| (socket.local_address.port(), socket.local_address)));
        } else if found.iter().all(|listener| Some(listener.0) != self.port) {
            return found.into_iter().map(|listener| reachable(listener.1)).collect();
        }
        let wanted =
            found.into_iter().filter(|listener| self.port.is_none_or(|port| port == listener.0));
        wanted.map(|listener| reachable(listener.1)).collect()
    }
}

fn sockets(pid: Pid) -> Vec<u64> {
    let files =
        Process::new(pid.0 as i32).and_then(|process| process.fd()).into_iter().flatten().flatten();
    files
        .filter_map(
            |file| if let FDTarget::Socket(inode) = file.target { Some(inode) } else { None },
        )
        .collect()
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}

/// The values of an option, given as `--name value` or `--name=value`.
fn values<'a>(words: &'a [String], names: &'a [&str]) -> impl Iterator<Item = &'a str> {
    words.iter().enumerate().filter_map(|(at, word)| match word.split_once('=') {
        Some((name, value)) => names.contains(&name).then_some(value),
        None => words.get(at + 1).filter(|_| names.contains(&&**word)).map(String::as_str),
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn only_the_named_port_counts_and_only_if_the_server_holds_it() {
        let held = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [first, second] = held.each_ref().map(|listener| listener.local_addr().unwrap());
        let listeners = |command: &str, pids: &[u32]| {
            let launch = ServerLaunch::new(command.split(' ').map(Into::into).collect());
            launch.listeners(pids.iter().copied().map(Pid))
        };
        let (named, us) = (format!("vllm serve --port={}", first.port()), [std::process::id()]);
        assert_eq!(listeners(&named, &us), [first]);
        assert_eq!(listeners(&named, &[]), []);
        assert!(listeners("server --port 0", &us).contains(&second));
    }
}
