//! Bounds on the lists and the text that a document takes from a capture.

use serde::Serialize;
use tracer_model::text::printable;

/// No name or sentence of an honest capture is longer, in characters.
const MAX_TEXT: usize = 600;

/// The first of a list, and how many are left out.
#[derive(Serialize)]
pub(super) struct Excerpt<T> {
    pub shown: Vec<T>,
    pub more: u64,
}

impl<T> Default for Excerpt<T> {
    fn default() -> Self {
        Self { shown: Vec::new(), more: 0 }
    }
}

impl<T> Excerpt<T> {
    pub(super) fn first(limit: usize, items: impl IntoIterator<Item = T>) -> Self {
        Self::map_first(limit, items, |item| item)
    }

    pub(super) fn map_first<I>(
        limit: usize,
        items: impl IntoIterator<Item = I>,
        map: impl Fn(I) -> T,
    ) -> Self {
        let mut items = items.into_iter();
        Self { shown: items.by_ref().take(limit).map(map).collect(), more: items.count() as u64 }
    }
}

/// Text from a capture, printable and of a bounded length.
pub(super) fn clip(text: impl ToString) -> String {
    let text = text.to_string();
    let text = printable(&text);
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}
