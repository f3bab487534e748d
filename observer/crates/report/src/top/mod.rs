//! The terminal view: what is on the screen, and what each key does to it.

mod lists;
#[cfg(test)]
mod tests;
mod timeline;

use observer_analysis::SessionView;
use observer_journal::SessionEntry;
use observer_model::text::printable;
use observer_model::units::duration;
use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Tabs, Wrap};

const PAGE: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Tab {
    #[default]
    Timeline,
    Findings,
    Ranks,
    Sites,
    Sessions,
}

const TABS: [Tab; 5] = [Tab::Timeline, Tab::Findings, Tab::Ranks, Tab::Sites, Tab::Sessions];

#[derive(Debug, PartialEq)]
pub enum ScreenAction {
    Quit,
    /// By its place among the sessions.
    Open(usize),
}

#[derive(Default)]
pub struct Screen {
    /// Newest first.
    pub sessions: Vec<SessionEntry>,
    /// The id of the one that is shown.
    pub open: String,
    pub picture: Option<SessionView>,
    /// How far reading has come, or what went wrong with it.
    pub notice: Option<String>,
    tab: Tab,
    /// The first row that is shown, or in a list to choose from, the chosen one.
    row: usize,
    rank: Option<u32>,
}

impl Screen {
    pub fn new(sessions: Vec<SessionEntry>) -> Self {
        Self { sessions, ..Self::default() }
    }

    pub fn is_listing(&self) -> bool {
        self.tab == Tab::Sessions
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<ScreenAction> {
        let at = TABS.iter().position(|&tab| tab == self.tab).unwrap_or(0);
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Some(ScreenAction::Quit);
            }
            KeyCode::Char('q') | KeyCode::Esc => return Some(ScreenAction::Quit),
            KeyCode::Char(digit @ '1'..='5') => self.select_tab(digit as usize - '1' as usize),
            KeyCode::Right | KeyCode::Tab => self.select_tab(at + 1),
            KeyCode::Left | KeyCode::BackTab => self.select_tab(at + TABS.len() - 1),
            KeyCode::Down | KeyCode::Char('j') => self.row += 1,
            KeyCode::Up | KeyCode::Char('k') => self.row = self.row.saturating_sub(1),
            KeyCode::PageDown => self.row += PAGE,
            KeyCode::PageUp => self.row = self.row.saturating_sub(PAGE),
            KeyCode::Home => self.row = 0,
            KeyCode::Char('r') => {
                let ranks = self
                    .picture
                    .iter()
                    .flat_map(|view| &view.chart)
                    .flat_map(|chart| chart.ranks());
                self.rank = ranks.into_iter().find(|&rank| Some(rank) > self.rank);
            }
            KeyCode::Enter if self.tab == Tab::Sessions => {
                let chosen = self.row.min(self.sessions.len().checked_sub(1)?);
                self.rank = None;
                self.select_tab(0);
                return Some(ScreenAction::Open(chosen));
            }
            _ => {}
        }
        None
    }

    fn select_tab(&mut self, at: usize) {
        (self.tab, self.row) = (TABS[at % TABS.len()], 0);
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let one = Constraint::Length(1);
        let [heading, tabs, body, footer] =
            Layout::vertical([one, one, Constraint::Fill(1), one]).areas(frame.area());
        frame.render_widget(self.heading(), heading);
        let titles = TABS.iter().zip(1..).map(|(tab, n)| format!("{n} {tab:?}"));
        frame.render_widget(
            Tabs::new(titles).select(TABS.iter().position(|&tab| tab == self.tab)),
            tabs,
        );
        self.body(frame, body);
        let rank = self.rank.map_or("all".into(), |rank| rank.to_string());
        let has_ranks =
            self.picture.iter().flat_map(|view| &view.chart).any(|chart| chart.ranks().len() > 1);
        let keys = match self.tab {
            Tab::Sessions => "  Enter open".into(),
            Tab::Timeline | Tab::Sites if has_ranks => format!("  r rank: {rank}"),
            _ => String::new(),
        };
        let notice = printable(self.notice.as_deref().unwrap_or_default());
        frame.render_widget(
            Line::from(vec![format!("q quit  ←→ view  ↑↓ scroll{keys}  ").dim(), notice.yellow()]),
            footer,
        );
    }

    fn heading(&self) -> Line<'static> {
        let id = printable(&self.open.chars().take(8).collect::<String>());
        let Some(SessionView { summary, .. }) = &self.picture else { return id.bold().into() };
        let facts = [
            Some(summary.status.clone()),
            summary.session.duration_ns().map(duration),
            summary.session.host.clone(),
            summary.processes.first().and_then(|process| process.command.clone()),
        ];
        let facts =
            facts.into_iter().flatten().map(|fact| Span::from(format!("  {}", printable(&fact))));
        [id.bold()].into_iter().chain(facts).collect()
    }

    fn body(&mut self, frame: &mut Frame, area: Rect) {
        let row = &mut self.row;
        match (self.tab, &self.picture) {
            (Tab::Sessions, _) => lists::sessions(frame, area, &self.sessions, row),
            (_, None) => {
                let notice = printable(self.notice.as_deref().unwrap_or("Reading..."));
                frame.render_widget(Paragraph::new(notice).wrap(Wrap { trim: true }), area);
            }
            (Tab::Timeline, Some(picture)) => timeline::draw(frame, area, picture, self.rank, row),
            (Tab::Findings, Some(picture)) => lists::findings(frame, area, picture, row),
            (Tab::Ranks, Some(picture)) => lists::ranks(frame, area, picture, row),
            (Tab::Sites, Some(picture)) => lists::sites(frame, area, picture, self.rank, row),
        }
    }
}
