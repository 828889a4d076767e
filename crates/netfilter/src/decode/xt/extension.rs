//! One match or target: its bytes, and what is decoded from them.

use std::fmt::{Display, Write};

use crate::model::{Match, Statement};

/// One match or target, as the kernel returns it.
#[derive(Clone, Copy)]
pub(crate) struct Blob<'a> {
    pub name: &'a str,
    pub revision: u8,
    pub data: &'a [u8],
    pub ipv6: bool,
}

/// Gathers an extension's text, as iptables-save prints it, and its meaning.
pub(super) struct ExtensionBuilder {
    pub text: String,
    pub meaning: Vec<Statement>,
}

impl ExtensionBuilder {
    pub(super) fn new(flag: &str, name: &str) -> Self {
        Self { text: format!("{flag} {name}"), meaning: Vec::new() }
    }

    pub(super) fn append(&mut self, words: impl Display) {
        // Writing to a String cannot fail.
        let _ = write!(self.text, " {words}");
    }

    pub(super) fn append_if(&mut self, condition: bool, words: impl Display) {
        if condition {
            self.append(words);
        }
    }

    pub(super) fn require(&mut self, test: Match) {
        self.meaning.push(Statement::Match(test));
    }

    /// Adds an option that `!` may invert, with the test that it stands for.
    pub(super) fn option(&mut self, invert: bool, words: impl Display, test: Match) {
        self.append_if(invert, "!");
        self.append(words);
        self.require(test.inverted(invert));
    }

    pub(super) fn finish(self) -> Statement {
        Statement::preformatted(self.text, self.meaning)
    }
}
