//! Observe a GPU job from outside, with eBPF and NVML.

mod record;
mod source;
mod store;
