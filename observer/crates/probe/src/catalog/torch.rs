//! PyTorch's allocators, by the functions through which they report to its profiler. They are called
//! with no profiler running. They can throw, so none of them has a return probe.

use super::Operation::*;
use super::*;

/// A `c10::Device` of type CPU.
const CPU: Operand = constant(0);

pub(super) fn rows() -> Vec<CatalogRow> {
    vec![
        (
            "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
            Tensor,
            (0..5).map(arg).collect(),
        ),
        (
            "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
            TensorRefused,
            [3, 0, 1, 2].map(arg).into(),
        ),
        ("_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm", HostTensor, vec![arg(1), arg(2)]),
        ("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", HostTensor, vec![arg(1)]),
        ("_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm", HostTensorRefused, vec![CPU, arg(1)]),
    ]
}
