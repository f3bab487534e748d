//! Variants of the OOM rule, from recordings. Tests of bundles stay live, since the capture writes
//! those.

use super::*;

#[test]
fn a_job_that_works_on_without_the_memory_has_no_oom() {
    let bed = TestBed::replay("oom/works-on", || {
        let bed = small_gpu();
        let job = script(&["alloc workspace 2G", "repeat 30", "launch 5", "sleep 100", "end"]);
        bed.run("", &job).ok();
        bed
    });
    assert!(findings(&bed, "oom").is_empty());
    assert_eq!(finding(&bed, "oom_retry")["metrics"]["requested_bytes"], 2048 * MIB);
}

#[test]
fn only_a_large_cache_of_partly_used_segments_is_fragmentation() {
    // Four segments each keep a tensor and leave `hole` MiB, and the rest of the GPU is filled.
    let program = "import ctypes, os, sys
c10, hole = ctypes.CDLL(sys.argv[1]), int(sys.argv[2])
c10.tensor_new.restype = ctypes.c_void_p
new = lambda mib: c10.tensor_new(ctypes.c_size_t(mib << 20), 1)
for segment in [new(200) for _ in range(4)]:
    c10.tensor_free(ctypes.c_void_p(segment), 1)
    new(200 - hole)
new(199)
print('ready', file=sys.stderr, flush=True)
sys.stdin.readline()
os._exit(0 if new(2 * hole) else 1)";
    for (hole, fragmented) in [("4", 0), ("80", 1)] {
        let bed = TestBed::replay(&format!("oom/holes-of-{hole}-mib"), || {
            let bed = small_gpu();
            let job = bed.start(&["python3", "-c", program, &sim("lib-torch/libc10.so"), hole]);
            let observer = bed.attach(&job, "");
            eventually("the device is sampled", || !bed.records("device_sample").is_empty());
            assert_eq!(job.finish().code, Some(1));
            observer.finish().ok();
            bed
        });
        let oom = finding(&bed, "oom");
        assert_eq!(oom["metrics"]["fragmented"], fragmented, "{oom}");
    }
}
