//! Where the user is, and what each key does there.

use ratatui::Frame;

use super::{
    board::{Board, SelectedItem},
    draw::Renderer,
    items::{self, Item},
};

const PAGE_ROWS: isize = 10;
const MAX_SEARCH: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopKey {
    Up,
    Down,
    PageUp,
    PageDown,
    Home,
    End,
    Enter,
    Escape,
    Backspace,
    Tab,
    Character(char),
}

/// What a key asks of the screen's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopAction {
    Save(SelectedItem),
    Quit,
}

/// One of the pages that the user has gone through.
#[derive(Default)]
struct PageState {
    /// What it is about. The first page is about everything.
    of: Option<SelectedItem>,
    /// It is about everything, and lists the clients in place of the backends.
    lists_clients: bool,
    /// The row that the user has moved to. It stays picked while the rows change places.
    cursor: Option<SelectedItem>,
    /// The first line that is shown, on a page of text.
    scroll: usize,
    search: String,
}

impl PageState {
    fn is_text(&self) -> bool {
        matches!(self.of, Some(SelectedItem::Flow(_) | SelectedItem::Finding(_)))
    }

    /// On the first page the findings follow the backends.
    fn items(&self, board: &Board) -> Vec<Item> {
        let search = self.search.trim().to_lowercase();
        match self.of {
            _ if self.is_text() => Vec::new(),
            Some(of) => items::flows(board, of, &search),
            None if self.lists_clients => items::clients(board, &search),
            None => {
                items::backends(board, &search).chain(items::findings(board, &search)).collect()
            }
        }
    }

    fn position(&self, items: &[Item]) -> usize {
        items.iter().position(|item| Some(item.selected) == self.cursor).unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Screen {
    page: PageState,
    /// The pages that Escape goes back to.
    behind: Vec<PageState>,
    is_searching: bool,
    /// The board as it was when the user paused. The trace goes on meanwhile.
    paused: Option<Box<Board>>,
    /// An answer to the last key.
    message: String,
    colour: bool,
}

impl Screen {
    pub fn new(colour: bool) -> Self {
        Self { colour, ..Self::default() }
    }

    /// The board that the user is looking at.
    pub fn shown<'a>(&'a self, live: &'a Board) -> &'a Board {
        self.paused.as_deref().unwrap_or(live)
    }

    pub fn tell(&mut self, message: String) {
        self.message = message;
    }

    pub fn press(&mut self, key: TopKey, live: &Board) -> Option<TopAction> {
        self.message.clear();
        if self.is_searching && self.edit_search(key) {
            return None;
        }
        let items = self.page.items(self.shown(live));
        let picked = items.get(self.page.position(&items)).map(|item| item.selected);
        match key {
            TopKey::Up | TopKey::Character('k') => self.step(-1, &items),
            TopKey::Down | TopKey::Character('j') => self.step(1, &items),
            TopKey::PageUp => self.step(-PAGE_ROWS, &items),
            TopKey::PageDown => self.step(PAGE_ROWS, &items),
            TopKey::Home | TopKey::Character('g') => self.step(isize::MIN, &items),
            TopKey::End | TopKey::Character('G') => self.step(isize::MAX, &items),
            TopKey::Tab => {
                let is_finding = |it: SelectedItem| matches!(it, SelectedItem::Finding(_));
                let other = items
                    .iter()
                    .find(|it| is_finding(it.selected) != picked.is_some_and(is_finding));
                self.page.cursor = other.map(|item| item.selected).or(picked);
            }
            TopKey::Enter if picked.is_some() => {
                self.page.cursor = picked;
                self.behind.push(std::mem::take(&mut self.page));
                self.page.of = picked;
            }
            TopKey::Escape if !self.page.search.is_empty() => self.page.search.clear(),
            TopKey::Escape | TopKey::Backspace => self.page = self.behind.pop().unwrap_or_default(),
            TopKey::Character('/') => self.is_searching = !self.page.is_text(),
            TopKey::Character('p' | ' ') => {
                self.paused = self.paused.is_none().then(|| Box::new(live.clone()))
            }
            TopKey::Character('c') if self.behind.is_empty() => {
                self.behind.push(std::mem::take(&mut self.page));
                self.page.lists_clients = true;
            }
            TopKey::Character('s') => return picked.or(self.page.of).map(TopAction::Save),
            TopKey::Character('q') => return Some(TopAction::Quit),
            TopKey::Enter | TopKey::Character(_) => {}
        }
        None
    }

    pub fn draw(&mut self, frame: &mut Frame, live: &Board) {
        let (board, page) = (self.paused.as_deref().unwrap_or(live), &self.page);
        let notice = if self.message.is_empty() { &live.notice } else { &self.message };
        let mut renderer = Renderer { frame, colour: self.colour };
        let body = renderer.bars(board, self.paused.is_some(), notice, &self.keys());
        let items = page.items(board);
        let picked = page.position(&items);
        if page.lists_clients {
            return renderer.clients(body, &items, picked);
        }
        let Some(of) = page.of else { return renderer.overview(body, &items, picked, board) };
        let body = renderer.titled(body, &items::title(board, of));
        match page.is_text() {
            true => renderer.text(body, &items::details(board, of), &mut self.page.scroll),
            false => renderer.flows(body, &items, picked),
        }
    }

    fn keys(&self) -> String {
        let search = match self.page.search.as_str() {
            typed if self.is_searching => return format!("/{typed}▏  Enter keep  Esc clear"),
            "" => " search",
            typed => typed,
        };
        let own = match self.page.of {
            _ if self.page.is_text() => "scroll  Esc back".to_owned(),
            _ if self.behind.is_empty() => {
                format!("move  Enter open  Tab findings  c clients  /{search}")
            }
            _ => format!("move  Enter open  Esc back  /{search}"),
        };
        let pause = if self.paused.is_some() { "resume" } else { "pause" };
        format!("↑↓ {own}  p {pause}  s save  q quit")
    }

    /// False for a key that has its usual meaning.
    fn edit_search(&mut self, key: TopKey) -> bool {
        let search = &mut self.page.search;
        match key {
            TopKey::Character(_) if search.len() >= MAX_SEARCH => {}
            TopKey::Character(character) => search.push(character),
            TopKey::Backspace => drop(search.pop()),
            TopKey::Escape => (*search, self.is_searching) = (String::new(), false),
            TopKey::Enter => self.is_searching = false,
            _ => return false,
        }
        true
    }

    fn step(&mut self, rows: isize, items: &[Item]) {
        let page = &mut self.page;
        page.scroll = page.scroll.saturating_add_signed(rows);
        let position = page.position(items).saturating_add_signed(rows);
        page.cursor = items.get(position).or(items.last()).map(|item| item.selected);
    }
}
