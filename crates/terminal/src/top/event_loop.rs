//! The thread that has the terminal: it reads keys, draws, and saves what the user picks.

use std::{
    collections::VecDeque,
    io::{self, Write},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver},
    },
    thread,
    time::{Duration, Instant},
};

use ratatui::{
    Terminal,
    backend::CrosstermBackend,
    crossterm::{
        cursor,
        event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers},
        execute,
        terminal::{self, EnterAlternateScreen, LeaveAlternateScreen},
    },
};
use tracer_capture::{ExcerptFilter, History};
use tracer_output::top::{Board, Screen, TopAction, TopKey};

use crate::{console, lock};

/// How long it waits for a key before it looks for a signal, and before it draws anyway.
const POLL: Duration = Duration::from_millis(50);
const DRAW_EVERY: Duration = Duration::from_millis(250);
/// So many of the lines for the user are told again once the screen has gone.
const REPEATED_NOTICES: usize = 20;

#[derive(Clone)]
pub(super) struct TopState {
    pub board: Arc<Mutex<Board>>,
    pub history: Arc<Mutex<History>>,
    pub is_closing: Arc<AtomicBool>,
}

pub(super) fn close_on_signals(is_closing: &Arc<AtomicBool>) -> io::Result<()> {
    use signal_hook::{consts, flag};
    for &signal in consts::TERM_SIGNALS {
        flag::register(signal, is_closing.clone())?;
    }
    #[cfg(unix)]
    {
        flag::register(consts::SIGHUP, is_closing.clone())?;
        // The screen is the summary so far.
        flag::register(consts::SIGUSR1, Arc::default())?;
    }
    Ok(())
}

/// Puts the terminal back as it was, however the thread ends.
struct RawModeGuard {
    notices: Arc<Mutex<VecDeque<String>>>,
}

fn restore() {
    // A terminal that has gone needs nothing.
    let _ = terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), LeaveAlternateScreen, cursor::Show);
}

impl RawModeGuard {
    fn begin(board: Arc<Mutex<Board>>) -> io::Result<Self> {
        let guard = Self { notices: Arc::default() };
        let notices = guard.notices.clone();
        console::redirect_notices(Some(Box::new(move |line| {
            lock(&board).tell(line);
            let mut notices = lock(&notices);
            if notices.len() >= REPEATED_NOTICES {
                notices.pop_front();
            }
            notices.push_back(line.to_owned());
        })));
        // A panic's message would be lost with the screen that it is written on.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
        }));
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen)?;
        Ok(guard)
    }
}

impl Drop for RawModeGuard {
    fn drop(&mut self) {
        restore();
        console::redirect_notices(None);
        lock(&self.notices).iter().for_each(|line| console::tell(line));
    }
}

pub(super) fn run(shared: &TopState) -> io::Result<()> {
    let _guard = RawModeGuard::begin(shared.board.clone())?;
    let mut terminal = Terminal::new(CrosstermBackend::new(io::stdout()))?;
    let colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
    let mut screen = Screen::new(colour);
    let mut drawn: Option<Instant> = None;
    let events = read_events();
    while !shared.is_closing.load(Ordering::Relaxed) && !has_hung_up() {
        if !matches!(drawn, Some(drawn) if drawn.elapsed() < DRAW_EVERY) {
            // The lock is given back before the terminal is written to, which may be slow.
            terminal.draw(|frame| screen.draw(frame, &lock(&shared.board)))?;
            drawn = Some(Instant::now());
        }
        let Ok(event) = events.recv_timeout(POLL) else { continue };
        drawn = None;
        let Event::Key(pressed) = event? else { continue };
        if pressed.modifiers.contains(KeyModifiers::CONTROL) && pressed.code == KeyCode::Char('c') {
            break;
        }
        let Some(key) = key_of(pressed) else { continue };
        let action = screen.press(key, &lock(&shared.board));
        match action {
            Some(TopAction::Quit) => break,
            Some(TopAction::Save(selected)) => {
                let tuples = screen.shown(&lock(&shared.board)).tuples(selected).collect();
                match save(&shared.history, &ExcerptFilter { tuples, ..ExcerptFilter::default() }) {
                    Ok(Some(path)) => console::tell(&format!("Saved {}.", path.display())),
                    Ok(None) => {
                        screen.tell("Its packets are no longer kept; pick a newer flow.".to_owned())
                    }
                    Err(error) => screen.tell(format!("Not saved: {error}.")),
                }
            }
            None => {}
        }
    }
    Ok(())
}

/// On a terminal that has gone, the library's read never returns. So it has a thread that nobody waits for.
fn read_events() -> Receiver<io::Result<Event>> {
    let (sender, events) = mpsc::sync_channel(0);
    thread::spawn(move || while sender.send(event::read()).is_ok() {});
    events
}

fn has_hung_up() -> bool {
    #[cfg(unix)]
    return console::is_stdout_closed();
    #[cfg(not(unix))]
    false
}

fn key_of(pressed: KeyEvent) -> Option<TopKey> {
    if pressed.kind == KeyEventKind::Release || pressed.modifiers.contains(KeyModifiers::CONTROL) {
        return None;
    }
    Some(match pressed.code {
        KeyCode::Up => TopKey::Up,
        KeyCode::Down => TopKey::Down,
        KeyCode::PageUp => TopKey::PageUp,
        KeyCode::PageDown => TopKey::PageDown,
        KeyCode::Home => TopKey::Home,
        KeyCode::End => TopKey::End,
        KeyCode::Enter | KeyCode::Right => TopKey::Enter,
        KeyCode::Esc | KeyCode::Left => TopKey::Escape,
        KeyCode::Backspace => TopKey::Backspace,
        KeyCode::Tab | KeyCode::BackTab => TopKey::Tab,
        KeyCode::Char(character) => TopKey::Character(character),
        _ => return None,
    })
}

/// Writes a new file in the current folder. `None` if nothing of what is wanted is kept.
fn save(history: &Mutex<History>, wanted: &ExcerptFilter) -> io::Result<Option<PathBuf>> {
    let Some(capture) = lock(history).excerpt(wanted)? else { return Ok(None) };
    let mut names = (1..).map(|number| PathBuf::from(format!("viptrace-{number}.pcapng")));
    let path = names.find(|path| path.symlink_metadata().is_err()).unwrap_or_default();
    let written = tracer_capture::create(&path, false)?.write_all(&capture);
    if written.is_err() {
        std::fs::remove_file(&path)?;
    }
    written.map(|()| Some(path))
}
