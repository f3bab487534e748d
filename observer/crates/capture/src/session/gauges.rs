//! What a session tells `--listen`.

use observer_analysis::{Analysis, Summary};
use observer_metrics::{Board, JobMeter, MachineMeter, Vitals};
use observer_model::{Health, Record};

use super::Settings;

pub(super) struct Gauges {
    job: Option<JobMeter>,
    /// Under the agent, the machine is the agent's to tell of.
    machine: Option<MachineMeter>,
    pub vitals: Vitals,
}

impl Gauges {
    pub fn new(board: Option<&Board>) -> Self {
        Self { job: board.map(Board::job), machine: None, vitals: Vitals::default() }
    }

    pub fn watch_machine(&mut self, settings: &Settings, health: Vec<Health>) {
        self.machine = settings.board.as_ref().map(Board::machine);
        self.vitals = Vitals { health, interval: settings.interval, ..Vitals::default() };
    }

    pub fn push(&mut self, records: &[Record]) {
        if let Some(machine) = &mut self.machine {
            records.iter().for_each(|record| machine.push(record));
        }
    }

    pub fn publish(&mut self, analysis: &Analysis, now_ns: u64) {
        self.machine.iter_mut().for_each(|it| it.publish(&self.vitals));
        self.job.iter_mut().for_each(|it| it.publish(analysis, now_ns));
    }

    pub fn finish(self, analysis: &Analysis, summary: &Summary) {
        self.job.into_iter().for_each(|it| it.finish(analysis, summary));
    }
}
