//! Which processes belong to one job, besides a process and its descendants.

use std::collections::BTreeSet;

use observer_host::target::{Naming, Origin, identify};
use observer_model::Pid;

use super::candidate::Candidate;

/// Where the ranks of one world meet, for PyTorch and for Open MPI.
const MEETING_VARIABLES: [&str; 3] = ["MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE"];

/// Nothing that differs in this shares a session, whatever it says of itself.
#[derive(Clone, Debug, PartialEq)]
struct Home {
    uid: u32,
    /// Its pod, or else its container.
    place: Option<String>,
    slurm_job: Option<String>,
}

impl From<&Origin> for Home {
    fn from(origin: &Origin) -> Self {
        let place = origin.pod_uid.clone().or_else(|| origin.container.clone());
        Self { uid: origin.uid, place, slurm_job: origin.slurm_job.clone() }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Bond {
    JobId(String),
    /// Ranks that name one meeting place, or with none, that have one parent.
    World {
        size: u32,
        meeting: Vec<String>,
        parent: Option<Pid>,
    },
    Place,
}

/// What a job's first processes have in common.
#[derive(Clone, Debug)]
pub(super) struct Group {
    home: Home,
    /// Who runs it, which differs from its owner where root alone may read the session.
    user: u32,
    bond: Option<Bond>,
    ranks: BTreeSet<u32>,
}

impl Group {
    /// `own` is the agent's origin: the container that it runs in is the whole host to it.
    pub fn of(process: &Candidate, parent: Option<Pid>, naming: &Naming, own: &Origin) -> Self {
        let Candidate { pid, origin, invocation, .. } = process;
        let (home, rank) = (Home::from(origin), identify(*pid, None, invocation).rank);
        let world = rank.map(|rank| {
            let meeting = MEETING_VARIABLES.iter().filter_map(|it| invocation.variable(it));
            let meeting: Vec<_> = meeting.map(String::from).collect();
            let parent = parent.filter(|_| meeting.is_empty());
            Bond::World { size: rank.world_size, meeting, parent }
        });
        let is_contained = home.place.is_some() && home.place != Home::from(own).place;
        let bond = naming.own_job_id(origin, invocation).map(Bond::JobId);
        let bond = bond.or(world).or(is_contained.then_some(Bond::Place));
        let user = origin.user();
        Self { home, user, bond, ranks: rank.map(|it| it.rank).into_iter().collect() }
    }

    /// Whether it may be a job beside these. The last eighth of the places is kept for users who hold
    /// fewer than half.
    pub fn fits<'a>(&self, jobs: impl ExactSizeIterator<Item = &'a Self>, max: usize) -> bool {
        let (all, own) = (jobs.len(), jobs.filter(|it| it.user == self.user).count());
        let is_greedy = self.user != 0 && own >= max / 2;
        all < max - if is_greedy { max / 8 } else { 0 }
    }

    /// The same rank again is another run.
    pub fn takes(&self, other: &Self) -> bool {
        let is_bound = self.bond.is_some() && self.bond == other.bond;
        let is_neighbour = (&self.home, self.user) == (&other.home, other.user);
        is_bound && is_neighbour && self.ranks.is_disjoint(&other.ranks)
    }

    pub fn join(&mut self, other: Self) {
        self.ranks.extend(other.ranks);
    }

    /// Whether root alone may read its session.
    pub fn is_roots(&self) -> bool {
        self.home.uid == 0
    }

    /// Whether a descendant stays in the job.
    pub fn keeps(&self, origin: &Origin) -> bool {
        self.home == Home::from(origin)
    }
}

#[cfg(test)]
mod tests {
    use observer_host::target::Invocation;

    use super::*;

    fn group(environment: &str, origin: &Origin, own: &Origin) -> Group {
        let environment = environment.split(' ').map(String::from).collect();
        let invocation = Invocation { environment, ..Invocation::default() };
        let process = Candidate { pid: Pid(9), origin: origin.clone(), invocation, refusal: None };
        Group::of(&process, Some(Pid(1)), &Naming::default(), own)
    }

    fn are_one(a: &str, b: &str) -> bool {
        let host = Origin::default();
        group(a, &host, &host).takes(&group(b, &host, &host))
    }

    #[test]
    fn siblings_are_one_job_only_by_an_id_or_as_distinct_ranks_of_one_world() {
        assert!(!are_one("", ""));
        assert!(are_one("TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=a"));
        assert!(!are_one("TORCHELASTIC_RUN_ID=a", "TORCHELASTIC_RUN_ID=b"));
        assert!(are_one("RANK=0 WORLD_SIZE=2", "RANK=1 WORLD_SIZE=2"));
        assert!(!are_one("RANK=0 WORLD_SIZE=2", "RANK=0 WORLD_SIZE=2"));
        assert!(!are_one("RANK=0 WORLD_SIZE=2", "RANK=1 WORLD_SIZE=4"));
        assert!(!are_one("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "RANK=1 WORLD_SIZE=2 MASTER_PORT=2"));
    }

    #[test]
    fn no_id_joins_another_users_job_or_another_pods() {
        let (host, id) = (Origin::default(), "TORCHELASTIC_RUN_ID=a");
        let first = group(id, &host, &host);
        let pod = Origin { pod_uid: Some("p".into()), ..host.clone() };
        for other in [Origin { uid: 7, ..host.clone() }, pod] {
            assert!(!first.takes(&group(id, &other, &host)) && !first.keeps(&other));
        }
    }

    #[test]
    fn users_whose_sessions_go_to_root_stay_apart_and_leave_places_for_others() {
        let of = |uid| {
            let origin = Origin { real_uid: Some(uid), ..Origin::default() };
            group("TORCHELASTIC_RUN_ID=a", &origin, &Origin::default())
        };
        assert!(of(7).takes(&of(7)) && !of(7).takes(&of(8)));
        let jobs = vec![of(7); 14];
        assert!(!of(7).fits(jobs.iter(), 16) && of(8).fits(jobs.iter(), 16));
    }

    #[test]
    fn a_container_is_one_job_unless_the_agent_runs_in_it() {
        let inside = Origin { container: Some("c".into()), ..Origin::default() };
        let are_one = |own: &Origin| group("", &inside, own).takes(&group("", &inside, own));
        assert!(are_one(&Origin::default()) && !are_one(&inside));
    }
}
