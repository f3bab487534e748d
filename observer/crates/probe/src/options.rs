//! What the user chooses about probing.

/// The layer at which CUDA is probed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ApiChoice {
    /// The driver, or the runtime in a process that has no driver.
    #[default]
    Auto,
    /// Only the driver.
    Driver,
    /// Only the runtime, also where it is linked into a program that was not stripped.
    Runtime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeOptions {
    /// The share of a thread's time that probes may take.
    pub budget: Option<f64>,
    pub api: ApiChoice,
    /// Whether to report the GPU libraries that unobserved processes load.
    pub discovers: bool,
}
