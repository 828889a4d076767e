//! Keeps untrusted text from acting on whatever shows it.

use std::borrow::Cow;

/// Whether a terminal would act on a letter: a control, or one that breaks lines or turns text round.
pub fn acts(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from packets, rules and captures, with whatever a terminal would act on spelt out instead.
pub fn printable(text: &str) -> Cow<'_, str> {
    // Most text has none of the bytes that such a letter can start or go on with, which is quick to see.
    let suspect = |found, byte| found | matches!(byte, ..0x20 | 0x7f..=0x81 | 0xc2 | 0xd8);
    if !text.bytes().fold(false, suspect) || !text.contains(acts) {
        return text.into();
    }
    let spell = |it: char| if acts(it) { it.escape_unicode().to_string() } else { it.into() };
    text.chars().map(spell).collect()
}
