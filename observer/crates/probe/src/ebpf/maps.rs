//! Typed access to the programs' maps.

use aya::Ebpf;
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use bytemuck::{Pod, Zeroable};
use observer_ebpf::{
    DiskCounters, Failure, Hook, Key, ProcessState, PythonLayout, ThreadProbeState,
};
use observer_model::Pid;

use crate::catalog::CATALOG;

/// Makes a `bytemuck::Pod` type an `aya::Pod`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct AyaPod<T>(T);

// SAFETY: both traits promise that any bytes are a valid value, and that there is no padding.
unsafe impl<T: Pod> aya::Pod for AyaPod<T> {}

/// Counters under keys that events announce.
pub(crate) struct CounterMap<V>(HashMap<MapData, AyaPod<Key>, AyaPod<V>>);

impl<V: Pod> CounterMap<V> {
    pub fn get(&self, key: Key) -> Option<V> {
        self.0.get(&AyaPod(key), 0).ok().map(|value| value.0)
    }

    /// Sets the value of a key that exists, and otherwise does nothing.
    pub fn set(&mut self, key: Key, value: V) {
        const BPF_EXIST: u64 = 2;
        // The only failure is a key that has gone already.
        let _ = self.0.insert(AyaPod(key), AyaPod(value), BPF_EXIST);
    }

    pub fn remove(&mut self, key: Key) {
        // The only failure is a key that has gone already.
        let _ = self.0.remove(&AyaPod(key));
    }
}

pub(crate) struct Maps {
    processes: HashMap<MapData, u32, AyaPod<ProcessState>>,
    pythons: HashMap<MapData, u32, AyaPod<PythonLayout>>,
    threads: HashMap<MapData, u64, AyaPod<ThreadProbeState>>,
    failures: Array<MapData, u64>,
    hooks: Array<MapData, u64>,
    pub callers: CounterMap<u64>,
    pub kernels: CounterMap<u64>,
    pub files: CounterMap<u64>,
    pub disks: CounterMap<DiskCounters>,
}

fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, MapError> {
    ebpf.take_map(name).ok_or_else(|| MapError::InvalidName { name: name.into() })?.try_into()
}

impl Maps {
    pub fn take(ebpf: &mut Ebpf) -> Result<(Self, RingBuf<MapData>), MapError> {
        if let Some(map) = ebpf.map_mut("ROWS") {
            let mut rows = Array::try_from(map)?;
            for (index, entry) in (0..).zip(CATALOG.iter()) {
                rows.set(index, AyaPod(entry.row()), 0)?;
            }
        }
        let maps = Self {
            processes: take(ebpf, "PROCESSES")?,
            pythons: take(ebpf, "PYTHONS")?,
            threads: take(ebpf, "THREADS")?,
            failures: take(ebpf, "FAILURES")?,
            hooks: take(ebpf, "HOOKS")?,
            callers: CounterMap(take(ebpf, "CALLERS")?),
            kernels: CounterMap(take(ebpf, "KERNELS")?),
            files: CounterMap(take(ebpf, "FILES")?),
            disks: CounterMap(take(ebpf, "DISKS")?),
        };
        Ok((maps, take(ebpf, "EVENTS")?))
    }

    /// From here on the kernel follows this process and its new children.
    pub fn observe(&mut self, pid: Pid) -> Result<(), MapError> {
        if self.process(pid).is_some() {
            return Ok(());
        }
        self.processes.insert(pid.0, AyaPod(ProcessState::zeroed()), 0)
    }

    pub fn release(&mut self, pid: Pid) {
        // The only failure is a process that has gone already.
        let _ = self.processes.remove(&pid.0);
    }

    /// A released process's threads keep their entries, which are stale if it is observed again.
    pub fn forget_threads(&mut self, pid: Pid) {
        let own = self.threads.iter().flatten().filter(|(_, thread)| thread.0.pid == pid.0);
        for task in own.map(|(task, _)| task).collect::<Vec<_>>() {
            // It may have exited.
            let _ = self.threads.remove(&task);
        }
    }

    #[cfg(test)]
    pub fn thread_count(&self) -> usize {
        self.threads.keys().count()
    }

    /// `None` once the process has exited.
    pub fn process(&self, pid: Pid) -> Option<ProcessState> {
        self.processes.get(&pid.0, 0).ok().map(|state| state.0)
    }

    pub fn set_python(&mut self, pid: Pid, layout: Option<PythonLayout>) {
        // There is room for every process, and most have no entry to remove.
        let _ = match layout {
            Some(layout) => self.pythons.insert(pid.0, AyaPod(layout), 0),
            None => self.pythons.remove(&pid.0),
        };
    }

    /// Tells the programs since when a hook has been attached, or that it is not.
    pub fn set_hook(&mut self, hook: Hook, attached_monotonic_ns: Option<u64>) {
        // The array has a place for each.
        let _ = self.hooks.set(hook as u32, attached_monotonic_ns.unwrap_or(u64::MAX), 0);
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.processes.keys().map_while(Result::ok).map(Pid).collect()
    }

    pub fn failures(&self, failure: Failure) -> u64 {
        self.failures.get(&(failure as u32), 0).unwrap_or(0)
    }
}
