//! Programs that load a GPU library only to watch the GPUs or to serve them to others.

use std::path::Path;

use observer_host::target::Invocation;

const NAMES: [&str; 24] = [
    "nvidia-smi",
    "nvidia-persistenced",
    "nvidia-powerd",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-device-plugin",
    "nvidia-container-cli",
    "nvidia-ctk",
    "nvidia-imex",
    "nv-fabricmanager",
    "nv-hostengine",
    "dcgm-exporter",
    "dcgmi",
    "gpu-feature-discovery",
    "mps-control-daemon",
    "k8s-device-plugin",
    "nvtop",
    "nvitop",
    "gpustat",
    "rocm-smi",
    "rocm_smi.py",
    "amd-smi",
    "amdsmi_cli.py",
    observer_model::PRODUCT,
];

/// Recognises a monitor by the name of its executable or, if it is written in Python, of its
/// script.
pub(super) fn name(invocation: &Invocation) -> Option<&'static str> {
    // A daemon outlives the upgrade that replaces its file.
    let program = file_name(&invocation.program)?.trim_end_matches(" (deleted)");
    let name = match program.starts_with("python") {
        true => file_name(
            invocation.arguments.iter().skip(1).find(|argument| !argument.starts_with('-'))?,
        )?,
        false => program,
    };
    NAMES.into_iter().find(|&monitor| monitor == name)
}

fn file_name(path: &impl AsRef<Path>) -> Option<&str> {
    path.as_ref().file_name()?.to_str()
}
