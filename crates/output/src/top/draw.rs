//! Lays a page out for the terminal's size. Colour only repeats what the text says.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style},
    text::Line,
    widgets::{Block, Borders, HighlightSpacing, Paragraph, Row, Table, TableState},
};
use tracer_model::{finding::Severity, text::printable};

use super::{
    board::{Board, SelectedItem},
    items::{BACKEND_COLUMNS, CLIENT_COLUMNS, FLOW_COLUMNS, Item},
};
use crate::wording::{counted, list};

const CURSOR: &str = "> ";
const NARROW: u16 = 72;
/// The most lines that one finding takes in the list.
const FINDING_LINES: usize = 2;

pub(super) struct Renderer<'a, 'b> {
    pub frame: &'a mut Frame<'b>,
    pub colour: bool,
}

/// Cuts a text in the middle, since names and addresses differ at their ends.
fn fit(text: &str, width: usize) -> String {
    let characters: Vec<_> = printable(text).chars().collect();
    if characters.len() <= width {
        return characters.into_iter().collect();
    }
    let tail = width.saturating_sub(1) * 2 / 3;
    let head = &characters[..width.saturating_sub(1) - tail];
    head.iter().chain(&['…']).chain(&characters[characters.len() - tail..]).collect()
}

fn wrap(text: &str, width: u16, indent: usize) -> Vec<String> {
    let indent = " ".repeat(indent.min(usize::from(width) / 2));
    let options = textwrap::Options::new(width.into())
        .subsequent_indent(&indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text), options).into_iter().map(String::from).collect()
}

impl Renderer<'_, '_> {
    /// Draws the lines at the top and the bottom of every page, and returns the area between them.
    pub(super) fn bars(
        &mut self,
        board: &Board,
        is_paused: bool,
        notice: &str,
        keys: &str,
    ) -> Rect {
        let (line, notice_height) = (Constraint::Length(1), u16::from(!notice.is_empty()));
        let heights = [line, Constraint::Fill(1), Constraint::Length(notice_height), line];
        let [top, body, below, bottom] = Layout::vertical(heights).areas(self.frame.area());
        self.header(top, board, is_paused);
        self.line(below, notice, self.style(Some(Severity::Warning)));
        self.line(bottom, keys, Style::new().reversed());
        body
    }

    fn style(&self, severity: Option<Severity>) -> Style {
        match severity {
            Some(Severity::Error) if self.colour => Style::new().fg(Color::Red).bold(),
            Some(Severity::Error) => Style::new().bold(),
            Some(Severity::Warning) if self.colour => Style::new().fg(Color::Yellow),
            _ => Style::new(),
        }
    }

    fn line(&mut self, area: Rect, text: &str, style: Style) {
        self.frame.render_widget(Line::styled(printable(text).into_owned(), style), area);
    }

    /// Draws a rule with a title, and returns the area below it.
    pub(super) fn titled(&mut self, area: Rect, title: &str) -> Rect {
        let title = format!("─ {} ", fit(title, usize::from(area.width).saturating_sub(4)));
        let block = Block::new().borders(Borders::TOP).title(title);
        self.frame.render_widget(&block, area);
        block.inner(area)
    }

    fn header(&mut self, area: Rect, board: &Board, is_paused: bool) {
        let mut state = counted(board.counts.flows, "flow");
        if board.counts.lost > 0 {
            state += &format!(", {} lost", counted(board.counts.lost, "event"));
        }
        let time = board.clock.zone.to_datetime(board.now.timestamp()).strftime("%T");
        let mode = match (is_paused, board.has_ended) {
            (true, _) => "PAUSED",
            (false, true) => "ended",
            (false, false) => "live",
        };
        let state = format!("  {state}  {mode} {time}");
        let room = usize::from(area.width).saturating_sub(state.chars().count());
        let subject =
            fit(&format!("viptrace top: {} on {}", board.subject, list(&board.nodes)), room);
        self.line(area, &format!("{subject:room$}{state}"), Style::new().reversed());
    }

    pub(super) fn overview(&mut self, area: Rect, items: &[Item], picked: usize, board: &Board) {
        let first_finding =
            items.partition_point(|it| !matches!(it.selected, SelectedItem::Finding(_)));
        let (backends, findings) = items.split_at(first_finding);
        let text_width = area.width.saturating_sub(CURSOR.len() as u16);
        let rows: Vec<_> = findings.iter().map(|item| self.finding_row(item, text_width)).collect();
        let needed = rows.iter().map(|(_, height)| *height).fold(0, u16::saturating_add);
        let wanted = 1 + needed.clamp(1, u16::MAX - 1);
        let backend_rows = backends.len().try_into().unwrap_or(u16::MAX);
        let left_over = area.height.saturating_sub(1).saturating_sub(backend_rows);
        let height = wanted.min(left_over.max(area.height / 2));
        let [above, below] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(height)]).areas(area);

        // A narrow terminal keeps the failures and the slowest times.
        let numbers = if area.width < NARROW { [0, 6, 6, 0, 0, 7] } else { [7, 6, 6, 6, 7, 7] };
        let name = text_width.saturating_sub(numbers.iter().map(|width| width + 1).sum());
        let widths: Vec<_> = [name].into_iter().chain(numbers).collect();
        let table = self.table(&BACKEND_COLUMNS, &widths, 1..7, backends);
        self.with_cursor(above, table, Some(picked).filter(|picked| *picked < backends.len()));

        let below = self.titled(below, if board.has_ended { "Findings" } else { "Open findings" });
        if findings.is_empty() {
            return self.line(below, "  none", Style::new());
        }
        let table = Table::new(rows.into_iter().map(|(row, _)| row), [Constraint::Fill(1)]);
        self.with_cursor(below, table, picked.checked_sub(first_finding));
    }

    fn finding_row(&self, item: &Item, width: u16) -> (Row<'static>, u16) {
        let mut lines = wrap(&item.cells.concat(), width.saturating_sub(1), 2);
        if lines.len() > FINDING_LINES {
            lines.truncate(FINDING_LINES);
            lines[FINDING_LINES - 1].push('…');
        }
        let height = lines.len() as u16;
        (Row::new([lines.join("\n")]).height(height).style(self.style(item.severity)), height)
    }

    pub(super) fn clients(&mut self, area: Rect, items: &[Item], picked: usize) {
        const NUMBER: u16 = 6;
        let area = self.titled(area, "Clients, with their open connections");
        let names = area.width.saturating_sub(CURSOR.len() as u16 + 4 * NUMBER + 5);
        let widths = [names - names / 2, NUMBER, NUMBER, NUMBER, NUMBER, names / 2];
        self.with_cursor(area, self.table(&CLIENT_COLUMNS, &widths, 1..5, items), Some(picked));
    }

    pub(super) fn flows(&mut self, area: Rect, items: &[Item], picked: usize) {
        if items.is_empty() {
            return self.line(area, "  none is kept", Style::new());
        }
        let (began, packets) = (12, 7);
        let outcome = items.iter().filter_map(|it| it.cells.last()).map(|it| it.len() as u16).max();
        let outcome = outcome.unwrap_or(0).clamp(8, (area.width / 4).max(8));
        let ends = area.width.saturating_sub(CURSOR.len() as u16 + began + packets + outcome + 4);
        let widths = [began, ends - ends / 2, ends / 2, packets, outcome];
        self.with_cursor(area, self.table(&FLOW_COLUMNS, &widths, 3..4, items), Some(picked));
    }

    fn table(
        &self,
        columns: &[&str],
        widths: &[u16],
        numbers: std::ops::Range<usize>,
        items: &[Item],
    ) -> Table<'static> {
        let cell = |(place, text): (usize, &str)| {
            let line = Line::from(fit(text, widths[place].into()));
            if numbers.contains(&place) { line.right_aligned() } else { line }
        };
        let rows = items.iter().map(|item| {
            Row::new(item.cells.iter().map(String::as_str).enumerate().map(cell))
                .style(self.style(item.severity))
        });
        let header =
            Row::new(columns.iter().copied().enumerate().map(cell)).style(Style::new().bold());
        Table::new(rows, widths.iter().copied()).header(header)
    }

    fn with_cursor(&mut self, area: Rect, table: Table, picked: Option<usize>) {
        let table = table
            .highlight_symbol(CURSOR)
            .highlight_spacing(HighlightSpacing::Always)
            .row_highlight_style(Style::new().reversed());
        let mut state = TableState::new().with_selected(picked);
        self.frame.render_stateful_widget(table, area, &mut state);
    }

    pub(super) fn text(&mut self, area: Rect, lines: &[(String, usize)], scroll: &mut usize) {
        let lines: Vec<_> =
            lines.iter().flat_map(|(line, indent)| wrap(line, area.width, *indent)).collect();
        let height = usize::from(area.height);
        *scroll = (*scroll).min(lines.len().saturating_sub(height));
        let mut shown: Vec<_> =
            lines.iter().skip(*scroll).take(height).map(|it| Line::from(it.as_str())).collect();
        let below = lines.len().saturating_sub(*scroll + height);
        if let (1.., Some(last)) = (below, shown.last_mut()) {
            let more = counted(below as u64 + 1, "more line");
            *last = Line::styled(format!("↓ {more}"), Style::new().bold());
        }
        self.frame.render_widget(Paragraph::new(shown), area);
    }
}
