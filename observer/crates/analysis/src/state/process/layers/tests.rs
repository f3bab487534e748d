use observer_model::testing::python_frame;
use observer_model::*;

use crate::fixture::{MIB, RecordStream, START_NS, torch_on_cpu};
use crate::summary::{MemoryLayers, MemoryUse};

fn memory(stream: &RecordStream) -> MemoryUse {
    stream.summary().processes.remove(0).memory
}

/// In MiB: device, process, traced, before the attach, unexplained, reserved, allocated.
fn figures(stream: &RecordStream) -> [Option<i64>; 7] {
    let [layers]: [MemoryLayers; 1] = memory(stream).layers.try_into().unwrap();
    let signed = |bytes: Option<u64>| bytes.map(|bytes| bytes as i64);
    [
        signed(layers.device_used_bytes),
        signed(layers.process_bytes),
        signed(layers.traced_bytes),
        signed(layers.before_attach_bytes),
        layers.unexplained_bytes,
        signed(layers.reserved_bytes),
        signed(layers.allocated_bytes),
    ]
    .map(|bytes| bytes.map(|bytes| bytes / MIB as i64))
}

#[test]
fn the_layers_are_of_one_moment_and_add_up() {
    let mut stream = RecordStream::on_gpu(true);
    // The driver is read before the ledger's totals come.
    stream.allocate(1, 500).used(900).charged(1, 600).ledger(1, 500).tensors(1, 400, 500);
    stream
        .wait_seconds(1)
        .free(1, 300)
        .ledger(1, 200)
        .tensors(1, 50, 200)
        .used(950)
        .charged(1, 300);
    assert_eq!(figures(&stream), [900, 600, 500, 0, 100, 500, 400].map(Some));
}

#[test]
fn a_reading_of_the_drivers_is_not_set_against_a_later_ledger() {
    let mut stream = RecordStream::on_gpu(true);
    stream.allocate(1, 100).used(150).charged(1, 150).allocate(1, 700).ledger(1, 800);
    assert_eq!(figures(&stream)[1..5], [150, 100, 0, 50].map(Some));
}

#[test]
fn a_reading_that_arrives_after_later_allocations_is_set_against_the_ledger_of_its_time() {
    // Its time is right, or it was stamped just after the next allocation.
    for stamped in [1.01, 1.022] {
        let mut stream = RecordStream::on_gpu(true);
        stream.at(1.0).allocate(1, 500).at(1.02).allocate(1, 50).at(1.09).allocate(1, 50);
        stream.ledger(1, 600).now_ns = START_NS;
        stream.at(stamped).used(510).charged(1, 510);
        assert_eq!(figures(&stream)[..5], [510, 510, 500, 0, 10].map(Some), "{stamped}");
    }
}

#[test]
fn a_count_of_cpu_tensors_that_stopped_is_not_given_as_their_peak() {
    let allocator = Allocator { pid: Pid(1), peak_allocated_bytes: MIB, ..Default::default() };
    assert_eq!(
        memory(RecordStream::new(true).add(Body::Allocator(allocator.into()))).allocator,
        None
    );
}

#[test]
fn a_late_attach_tells_older_memory_from_unexplained() {
    let mut stream = RecordStream::new(true);
    stream.device(0).process(1, "job").gap(Some(1), 0, Some(START_NS)).used(400).charged(1, 400);
    stream.wait_seconds(1).allocate(1, 200).ledger(1, 200).used(630).charged(1, 630);
    assert_eq!(figures(&stream)[..5], [630, 630, 200, 400, 30].map(Some));
}

#[test]
fn nothing_is_older_than_the_attach_on_a_device_that_was_empty_then() {
    let mut stream = RecordStream::on_gpu(true);
    stream
        .gap(Some(1), 0, Some(START_NS))
        .allocate(1, 200)
        .ledger(1, 200)
        .used(300)
        .charged(1, 300);
    assert_eq!(figures(&stream)[..5], [300, 300, 200, 0, 100].map(Some));
}

#[test]
fn a_layer_that_was_not_measured_is_null() {
    let without_ebpf = figures(RecordStream::on_gpu(false).used(700).charged(1, 600));
    assert_eq!(without_ebpf, [Some(700), Some(600), None, None, None, None, None]);
    let without_nvml = figures(RecordStream::new(true).process(1, "job").ledger(1, 500));
    assert_eq!(without_nvml, [None, None, Some(500), Some(0), None, None, None]);
}

#[test]
fn what_hides_the_lines_is_noted() {
    let mut stream = RecordStream::new(true);
    assert_eq!(memory(stream.process(1, "job")).sites, None);
    let (python, opaque_pools) = (Some("unknown".into()), vec!["JAX".into()]);
    stream.add(Body::Runtime(Runtime { pid: Pid(1), python, python_frames: false, opaque_pools }));
    stream.site(1, Pool::Device, python_frame("a.py", 3, "f"), 5);
    let MemoryUse { python, pool_note, sites, .. } = memory(&stream);
    assert!(python.is_some_and(|python| python.version.is_none() && python.note.is_some()));
    assert!(pool_note.unwrap().contains("JAX"));
    assert_eq!(sites.unwrap()[0].place, "a.py:3 in f");
}

#[test]
fn pytorch_on_the_cpu_is_no_gpu_job_and_its_gap_hides_no_gpu_call() {
    let summary = torch_on_cpu().summary();
    let process = &summary.processes[0];
    assert!(!process.gpu.active && process.memory.layers.is_empty());
    assert_eq!(process.gpu.launches.map(|launches| launches.count), Some(0));
    assert_eq!(process.memory.allocator.as_ref().unwrap()[0].allocated_bytes, 9);
}
