//! Which probes a function gets, and what each is told of itself.

use observer_ebpf::{Cookie, Ending, Group};
use observer_model::Pid;

use crate::calibrate::Costs;
use crate::catalog::CATALOG;
use crate::library::{Point, Role};
use crate::link::Program;

/// The probes of one group that share a link. An entry comes last, so that its end has a probe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    ReturnProbes,
    /// On the returns of calls that are unknown without them, and in callers.
    Exits,
    /// On the other returns. They give way to probes in the callers, once they are hot.
    ColdExits,
    Entries,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::ReturnProbes, Self::Exits, Self::ColdExits, Self::Entries];

    pub fn program(self) -> Program {
        match self {
            Self::ReturnProbes => Program::Return,
            Self::Exits | Self::ColdExits => Program::Exit,
            Self::Entries => Program::Entry,
        }
    }
}

pub(super) fn ending(point: &Point, costs: &Costs) -> Ending {
    let entry = &CATALOG[usize::from(point.row)];
    let Role::Function { returns } = &point.role else { return Ending::Caller };
    let allows_return_probe = costs.returns_survive_seccomp && point.site.depth_bytes == 0;
    match entry.action() {
        action if !action.wants_end() => Ending::Unwanted,
        _ if allows_return_probe && !entry.can_wait() => Ending::ReturnProbe,
        // The driver has fifty functions that copy, and a job calls a few.
        _ if entry.group() == Group::Copy && costs.spares_links => Ending::Caller,
        _ if returns.is_some() => Ending::OwnReturns,
        // A caller is learned from its first call, whose result may come too soon to be seen.
        action if allows_return_probe && action.needs_end() => Ending::ReturnProbe,
        _ => Ending::Caller,
    }
}

/// File offsets, each with its cookie.
pub(super) fn probes(point: &Point, part: Part, pid: Pid, costs: &Costs) -> Vec<(u64, Cookie)> {
    let (ending, site) = (ending(point, costs), point.site);
    let cookie = |cost_ns| Cookie::new(pid.0, point.row, ending, cost_ns);
    let at_site = |cookie| vec![(point.offset + site.offset, cookie)];
    let needs_end = CATALOG[usize::from(point.row)].action().needs_end();
    match (&point.role, part, ending) {
        (Role::Caller, Part::Exits, _) => at_site(cookie(costs.of(site.emulated, false))),
        (Role::Function { .. }, Part::Entries, _) => {
            let cost_ns = costs.of(site.emulated, ending == Ending::ReturnProbe);
            at_site(cookie(cost_ns).at_depth(site.depth_bytes))
        }
        (Role::Function { .. }, Part::ReturnProbes, Ending::ReturnProbe) => at_site(cookie(0)),
        (Role::Function { returns: Some(returns) }, _, Ending::OwnReturns)
            if part == if needs_end { Part::Exits } else { Part::ColdExits } =>
        {
            returns.iter().map(|&offset| (offset, cookie(costs.of(false, false)))).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::Site;

    fn endings(name: &str, returns_survive_seccomp: bool) -> [Ending; 2] {
        let row = CATALOG.iter().position(|it| it.name == name).unwrap() as u16;
        let costs = Costs {
            emulated_ns: 1,
            stepped_ns: 1,
            return_ns: 1,
            returns_survive_seccomp,
            spares_links: false,
        };
        let site = Site { offset: 0, length: 1, emulated: true, depth_bytes: 0 };
        [Some([9].into()), None].map(|returns| {
            let role = Role::Function { returns };
            ending(&Point { row, address: 0, offset: 0, site, code: [].into(), role }, &costs)
        })
    }

    #[test]
    fn no_sync_copy_or_free_has_its_return_address_replaced() {
        for name in ["cuCtxSynchronize", "cuMemcpyDtoHAsync_v2", "hipMemcpyWithStream", "cudaFree"]
        {
            assert_eq!(endings(name, true), [Ending::OwnReturns, Ending::Caller], "{name}");
        }
        assert_eq!(endings("ncclCommInitRank", true)[0], Ending::OwnReturns);
    }

    #[test]
    fn a_kernel_whose_return_probes_kill_under_seccomp_gets_none() {
        for entry in CATALOG.iter() {
            assert!(!endings(&entry.name, false).contains(&Ending::ReturnProbe), "{}", entry.name);
        }
        assert_eq!(endings("cuMemAlloc_v2", true), [Ending::ReturnProbe; 2]);
    }
}
