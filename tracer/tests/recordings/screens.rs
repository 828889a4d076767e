//! The screens of `top`, for some of the recordings.

use std::sync::{Arc, Mutex};

use jiff::tz::TimeZone;
use libtest_mimic::Trial;
use ratatui::{Terminal, backend::TestBackend};
use tracer_analysis::DriverOptions;
use tracer_output::top::{Board, BoardUpdater, Screen, TopKey};

const RECORDINGS: [&str; 3] = [
    "same_node_reply@host",
    "resolver_answers_servfail@host",
    "vxlan_blocked_between_nodes_ipv6@host",
];

pub(crate) fn trials() -> Vec<Trial> {
    let trial = |name: &'static str| {
        Trial::test(format!("screens::{name}"), move || {
            expect_test::expect_file![super::data().join(format!("{name}.screens"))]
                .assert_eq(&tour(&board(name)));
            Ok(())
        })
    };
    let sizes = Trial::test("screens::any_size_can_be_drawn", || {
        let (board, mut screen) = (board(RECORDINGS[0]), Screen::new(true));
        for _ in 0..3 {
            for (width, height) in [(0, 0), (1, 1), (7, 3), (30, 2), (2, 50), (400, 100)] {
                assert_eq!(
                    draw(&mut screen, &board, width, height).lines().count(),
                    usize::from(height)
                );
            }
            screen.press(TopKey::Enter, &board);
        }
        Ok(())
    });
    RECORDINGS.into_iter().map(trial).chain([sizes]).collect()
}

fn board(name: &str) -> Board {
    let board = Arc::new(Mutex::new(Board::new(TimeZone::UTC)));
    let sources =
        tracer_replay::open(&[super::data().join(format!("{name}.pcapng.gz"))]).expect("it opens");
    tracer_replay::run(
        sources,
        DriverOptions::default(),
        &mut BoardUpdater::new(board.clone()),
        &mut |_| {},
    )
    .expect("it replays");
    board.lock().expect("nothing has panicked").clone()
}

fn draw(screen: &mut Screen, board: &Board, width: u16, height: u16) -> String {
    let Ok(mut terminal) = Terminal::new(TestBackend::new(width, height));
    let Ok(frame) = terminal.draw(|frame| screen.draw(frame, board));
    let line = |y| {
        (0..width).map(|x| frame.buffer[(x, y)].symbol()).collect::<String>().trim_end().to_owned()
            + "\n"
    };
    (0..height).map(line).collect()
}

fn tour(board: &Board) -> String {
    use TopKey::{Character, Down, End, Enter, Escape, Tab};
    let steps: [&[TopKey]; 6] = [
        &[],
        &[Down, Enter],
        &[Enter],
        &[End],
        &[Escape, Escape, Tab, Enter],
        &[Escape, Character('/'), Character('z')],
    ];
    let (mut screen, mut screens) = (Screen::new(false), String::new());
    for keys in steps {
        for &key in keys {
            screen.press(key, board);
        }
        screens += &format!("after {keys:?}:\n{}\n", draw(&mut screen, board, 80, 24));
    }
    screens
}
