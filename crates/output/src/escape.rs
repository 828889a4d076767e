//! JSON that a terminal can show. The standard lets controls above ASCII, and marks that turn text round, stand
//! unescaped.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};
use tracer_model::text::acts;

struct Escaping;

impl Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|letter| match acts(letter) {
            true => write!(out, "\\u{:04x}", u32::from(letter)),
            false => write!(out, "{letter}"),
        })
    }
}

pub fn write_json(out: impl Write, value: &impl Serialize) -> io::Result<()> {
    Ok(value.serialize(&mut Serializer::with_formatter(out, Escaping))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_terminal_acts_on_is_escaped_and_reads_back_the_same() {
        let (text, mut json) = ("a\u{9b}31m\u{202e}\u{7f}\u{1b} → é", Vec::new());
        write_json(&mut json, &text).unwrap();
        assert_eq!(str::from_utf8(&json), Ok(r#""a\u009b31m\u202e\u007f\u001b → é""#));
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), text);
    }
}
