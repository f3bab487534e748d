//! PyTorch's allocators and training loop, mostly by the functions through which they report to its
//! profiler. Those are called with no profiler running. They can throw, so none has a return probe.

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

/// In `libtorch_cpu`. Wheels before 2.7 use the old `std::string`, and `execute` has gained an argument.
pub(super) fn training() -> Vec<CatalogRow> {
    // Both kinds of string begin with a pointer to their text. x86-64 passes the result's address first.
    let name = field(if cfg!(target_arch = "x86_64") { 1 } else { 0 }, 0);
    vec![
        (
            "_ZN5torch8autograd8profiler25record_function_enter_newERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt8optionalIS7_E \
             _ZN5torch8autograd8profiler25record_function_enter_newERKSsRKSt8optionalISsE",
            Range,
            vec![name],
        ),
        (
            "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_ \
             _ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_b",
            Backward,
            vec![],
        ),
        ("_ZN6caffe29serialize19PyTorchStreamWriter14writeEndOfFileEv", Saved, vec![]),
    ]
}
