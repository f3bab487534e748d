use observer_analysis::fixture::training_job;
use observer_analysis::{TimeWindow, ViewBuilder};
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::*;

fn screen() -> Screen {
    let (mut fold, mut job) = (ViewBuilder::new(TimeWindow::default(), Some(1024)), training_job());
    job.process(1, "evil\u{1b}[2J");
    for record in &job.records {
        fold.push(record);
    }
    Screen { picture: Some(fold.view("completed")), ..Screen::default() }
}

fn shown(screen: &mut Screen, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    if width == 0 { String::new() } else { terminal.backend().to_string() }
}

#[test]
fn each_view_has_its_subject_at_80_by_24() {
    let mut screen = screen();
    for expected in
        ["✕", "could not get 20.0 GiB", "1,200,000", "train.py:41 in step", "No session"]
    {
        let text = shown(&mut screen, 80, 24);
        assert!(text.contains(expected) && !text.contains('\u{1b}'), "{expected} in\n{text}");
        assert_eq!(screen.press(KeyCode::Right.into()), None);
    }
    assert_eq!(screen.press(KeyCode::Char('q').into()), Some(ScreenAction::Quit));
}

#[test]
fn any_size_and_any_scrolling_can_be_drawn() {
    let mut screen = screen();
    for (width, height) in [(0, 0), (1, 1), (20, 5), (33, 9), (400, 120)] {
        for _ in TABS {
            for key in [KeyCode::PageDown, KeyCode::Char('r'), KeyCode::Enter] {
                screen.press(key.into());
            }
            assert_eq!(shown(&mut screen, width, height).lines().count(), usize::from(height));
            screen.press(KeyCode::Tab.into());
        }
    }
}
