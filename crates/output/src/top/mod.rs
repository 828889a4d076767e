//! The screens of `viptrace top`.
//!
//! A [`Board`] gathers what the analysis gives out. A [`Screen`] is where the user is in it: it takes keys, and
//! draws. Neither knows of a terminal.

mod board;
mod draw;
mod flows;
mod items;
mod rates;
mod screen;

pub use board::{Board, BoardUpdater, SelectedItem};
pub use screen::{Screen, TopAction, TopKey};
