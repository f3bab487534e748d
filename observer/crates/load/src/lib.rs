//! Traffic for an OpenAI-compatible server. It runs on a thread of its own, and tells the session
//! its [`News`]. `docs/reference/inference.md` has the method.

mod answer;
mod arrival;
mod case;
mod driver;
mod endpoint;
pub mod engine;
mod file;
mod plan;
mod prompts;
mod ready;
mod request;
mod timer;

use std::sync::{Arc, mpsc};
use std::{io, thread};

use observer_host::Clock;
use observer_model::{Body, FailureKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;

pub use self::arrival::Arrival;
pub use self::endpoint::{Address, ApiKey, Endpoint};
pub use self::engine::Engine;
pub use self::plan::{Matrix, Plan};
pub use self::prompts::Prompts;

pub enum News {
    Record(u64, Body),
    /// The phase before it ends.
    Phase(u64, String),
    /// For the terminal alone. It may hold the server's own words.
    Say(String),
    Found {
        url: String,
        engine: Option<&'static str>,
        model: String,
        at_ns: u64,
    },
    Part(String, u64),
    Done(Result<(), Trouble>),
}

pub type Trouble = (FailureKind, String);

/// What the session can tell the load.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Orders {
    /// Where a server of ours listens so far.
    pub listeners: Vec<std::net::SocketAddr>,
    pub stop: Option<Trouble>,
}

#[derive(Clone)]
pub struct Outbox {
    sender: mpsc::Sender<News>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Outbox {
    /// `wake` is called for news that cannot wait for the reader's next turn.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> (Self, mpsc::Receiver<News>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, wake: Arc::new(wake) }, receiver)
    }

    pub fn send(&self, news: News) {
        let is_urgent = !matches!(news, News::Record(..));
        if self.sender.send(news).is_ok() && is_urgent {
            (self.wake)();
        }
    }
}

/// Call after a server of ours is forked, so that it keeps its own limit on open files. The last
/// news is [`News::Done`].
pub fn start(plan: Plan, clock: Clock, outbox: Outbox) -> io::Result<watch::Sender<Orders>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (orders, received) = watch::channel(Orders::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().name("load".into()).spawn(move || {
        let run = || runtime.block_on(driver::run(plan, clock, outbox.clone(), received));
        // The server must be stopped whatever becomes of us.
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        let failed = |_| Err((FailureKind::Interrupted, "the load generator failed".into()));
        outbox.send(News::Done(result.unwrap_or_else(failed)));
    })?;
    Ok(orders)
}
