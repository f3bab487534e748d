//! What one process's events mean.

use observer_ebpf::{Action, CallEvent, CallerEvent, Group, Header, Key, OUT_OF_MEMORY};
use observer_host::target::View;
use observer_model::{Api, Body};

use super::Observed;
use crate::catalog::{CATALOG, Operation};
use crate::event::{Event, Trace};
use crate::ledger::Call;
use crate::{Kit, catalog, collectives};

impl Observed {
    /// Any event but fork, exec and exit.
    pub fn handle(&mut self, kit: &mut Kit, header: &Header, at_ns: u64, event: Event) {
        let api = || CATALOG.get(header.detail as usize).map_or(Api::CudaDriver, |it| it.api);
        match event {
            Event::Call(call, trace) => self.call(kit, at_ns, call, &trace),
            Event::Copies(arrays) => {
                self.note_gaps();
                for index in 0..arrays[0].len() {
                    let operands = arrays.map(|array| array[index]);
                    self.directed.add(kit, &self.ledger, &mut self.space, operands);
                }
            }
            Event::LargeCopy { host_pointer, bytes } => {
                self.note_gaps();
                self.directed.add_large(&self.ledger, host_pointer, bytes);
            }
            Event::Synced => {
                let rounds = self.collectives.synced(at_ns);
                rounds.into_iter().for_each(|it| kit.emit(at_ns, Body::Round(it.into())));
            }
            Event::Name(event, text) => {
                let key = Key { pid: self.pid.0, image: self.image, id: event.handle };
                self.kernels.named(kit, &mut self.space, key, event, text);
                if self.kernels.has_many_retired() {
                    self.kernels_due_ns = 0;
                    self.report(kit);
                }
            }
            Event::Kernel(key, stack) => {
                self.kernels.first_launch(kit, &mut self.space, key, api(), stack)
            }
            Event::Library { inode, name } => {
                let had_driver = self.loads.has_driver;
                self.loads.announced(kit, &mut self.probes, inode, &name, at_ns);
                if self.loads.has_driver && !had_driver {
                    self.kernels.forget_runtime(kit);
                }
                self.space.forget();
                self.inspect(kit);
            }
            Event::ThreadExit => {
                self.ledger.thread_exited(header.tid);
                if self.probes.thread_exited(kit, header.tid) {
                    let reason = "the thread that held the probes exited";
                    self.loads.interrupted(&self.probes, at_ns, Some(kit.clock.now_ns()), reason);
                }
                self.space.view = self.probes.view();
            }
            Event::Spent => self.govern(kit),
            Event::Traced => self.probes.check_thread(kit, View { tid: header.tid }),
            Event::Caller(event) => self.caller(kit, event),
            Event::HotWaits(group) => {
                self.callers.move_group(kit, &mut self.probes, &mut self.space, group);
            }
            Event::File { key, device, path } => {
                self.usage.add_file(key, kit.mounts.full_path(device, path))
            }
            Event::Disk { key, name } => self.usage.add_disk(key, name),
            Event::Fork { .. }
            | Event::Exec { .. }
            | Event::Exit { .. }
            | Event::OomKill
            | Event::HookSpent(_) => {}
        }
    }

    fn caller(&mut self, kit: &mut Kit, event: &CallerEvent) {
        self.callers.add(kit, &mut self.probes, &mut self.space, event);
        // Only where there are no return probes. The call may have ended before its probe came.
        let entry = CATALOG.get(event.header.detail as usize);
        if entry.is_some_and(|it| it.action() == Action::Acquire && !it.api.is_collective()) {
            let at_ns = kit.clock.at_monotonic(event.header.time_ns);
            let reason = "this kernel's return probes are unsafe, and the first call was missed";
            self.loads.interrupted(&self.probes, at_ns, Some(kit.clock.now_ns()), reason);
            self.note_unseen_allocations();
        }
    }

    pub(super) fn inspect(&mut self, kit: &mut Kit) {
        if std::mem::take(&mut self.loads.has_news) {
            self.sites.inspect(kit, self.probes.view());
        }
    }

    fn call(&mut self, kit: &mut Kit, at_ns: u64, event: &CallEvent, trace: &Trace) {
        let header = &event.header;
        let Some(entry) = CATALOG.get(header.detail as usize) else { return };
        let (operation, operands, result) = (entry.operation, event.operands, event.result as u32);
        let has_counted = [Group::Launch, Group::Copy].map(|it| self.budget.on_since_ns(it));
        let calls_before = (has_counted == [Some(self.began_ns); 2]).then_some(event.calls_before);
        let (sites, space) = (&mut self.sites, &mut self.space);
        match operation {
            _ if entry.api.is_collective() && result != 0 => return,
            _ if entry.api.is_collective() => {
                let call = collectives::Call { operation, operands, tid: header.tid, at_ns };
                return self.collective(kit, &call);
            }
            Operation::AliasKernel if result == 0 => {
                return self.kernels.aliased(kit, operands[0], operands[1]);
            }
            Operation::AliasKernel => return,
            Operation::Tensor | Operation::HostTensor => {
                return sites.tensor(kit, space, operation, event, trace, at_ns);
            }
            Operation::TensorRefused | Operation::HostTensorRefused
                if self.failures[2].take(at_ns) =>
            {
                sites.refused(kit, space, (operation, calls_before), event, trace, at_ns);
                return self.report_memory(kit, at_ns);
            }
            Operation::TensorRefused | Operation::HostTensorRefused => {
                return kit.count("repeated_failures_omitted");
            }
            _ => {}
        }
        // A window shows half a story: an allocation whose free will not be seen, or a device that
        // the thread is about to leave. Only a failure to allocate stands on its own.
        let is_undoing = result != 0 && entry.action() == Action::Release;
        if self.budget.is_windowed(entry.group()) && (result == 0 || is_undoing) {
            return;
        }
        let is_estimated = matches!(entry.group(), Group::Pool | Group::Ledger);
        self.ledger_calls += u64::from(is_estimated && !is_undoing);
        self.note_gaps();
        self.memory_changed |= entry.group() != Group::Context;
        let allocates = matches!(operation, Operation::Allocate(_) | Operation::AllocatePitched);
        if allocates && result == 0 && self.ledger.is_full() {
            kit.count("ledger_full");
        }
        let call = Call { tid: header.tid, function: &entry.name, operation, operands, result };
        self.ledger.apply(&call, &mut |body| match body {
            Body::CallFailed(_)
                if !self.failures[usize::from(result == OUT_OF_MEMORY)].take(at_ns) =>
            {
                kit.count("repeated_failures_omitted")
            }
            mut body => {
                if let Body::CallFailed(failure) = &mut body {
                    failure.calls_before = calls_before.filter(|_| result == OUT_OF_MEMORY);
                }
                self.sites.driver(kit, &mut self.space, &mut body, trace, at_ns);
                kit.emit(at_ns, body);
            }
        });
        // Whether the job works on is told by how its calls rise from here, so they are written now.
        if result == OUT_OF_MEMORY && self.failure_reports.take(at_ns) {
            self.calls = None;
            self.report(kit);
        }
    }

    fn collective(&mut self, kit: &mut Kit, call: &collectives::Call) {
        let view = self.space.view;
        if let Some(round) = self.collectives.apply(call, |it| catalog::gloo_seat(view, it)) {
            kit.emit(call.at_ns, Body::Round(round.into()));
        }
        let groups = self.collectives.groups();
        if std::mem::replace(&mut self.budget.meets_for, groups) != groups {
            self.collectives.set_watched(self.sees_rounds(), call.at_ns);
        }
    }

    fn note_gaps(&mut self) {
        if self.loads.has_gap {
            self.ledger.note_gap();
        }
    }
}
