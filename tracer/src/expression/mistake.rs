//! Finds where an expression goes wrong. libpcap says only that it does.

use std::ops::Range;

/// Something that can follow each kind of word. An open bracket is closed after it.
const ENDINGS: [&str; 9] =
    ["", "tcp", "1", "192.0.2.1", "= 1", "1 = 1", "port 1", "host 192.0.2.1", "255.255.255.255"];

/// The first word after which nothing can save the expression. If it only ends too early, the place is its end.
pub(super) fn find(
    text: &str,
    complaint: &str,
    compile: impl Fn(&str) -> Result<(), String>,
) -> Range<usize> {
    let words = words(text);
    if let Some(named) =
        words.iter().find(|word| complaint.contains(&format!("'{}'", &text[(*word).clone()])))
    {
        return named.clone();
    }
    let can_go_on = |start: &str| {
        for ending in ENDINGS.into_iter().flat_map(|ending| {
            ["", " = 1"].map(|after| closed(&format!("{start} {ending}"), after))
        }) {
            match compile(&ending) {
                Ok(()) => return true,
                // Each further try would ask DNS again.
                Err(error) if error.contains("unknown host") => return false,
                Err(_) => {}
            }
        }
        false
    };
    words.into_iter().find(|word| !can_go_on(&text[..word.end])).unwrap_or(text.len()..text.len())
}

/// Runs of letters, digits and what addresses hold, and runs of operators. Each bracket stands alone.
fn words(text: &str) -> Vec<Range<usize>> {
    let is_operator = |letter: char| "&|=<>!".contains(letter);
    let stands_alone = |letter: char| "()[]".contains(letter);
    let (mut words, mut previous) = (Vec::<Range<usize>>::new(), ' ');
    for (at, letter) in text.char_indices() {
        let goes_on = !previous.is_whitespace()
            && !stands_alone(previous)
            && !stands_alone(letter)
            && is_operator(previous) == is_operator(letter);
        match words.last_mut() {
            _ if letter.is_whitespace() => {}
            Some(word) if goes_on => word.end = at + letter.len_utf8(),
            _ => words.push(at..at + letter.len_utf8()),
        }
        previous = letter;
    }
    words
}

/// With its brackets closed, and `after` put after the last square one.
fn closed(text: &str, after: &str) -> String {
    let mut open = Vec::new();
    for letter in text.chars() {
        match letter {
            '(' => open.push(")"),
            '[' => open.push("]"),
            ')' | ']' => drop(open.pop()),
            _ => {}
        }
    }
    let (outer, inner) = open.split_at(open.iter().position(|&it| it == "]").unwrap_or(0));
    let [outer, inner] =
        [outer, inner].map(|brackets| brackets.iter().rev().copied().collect::<String>());
    format!("{text}{inner}{after}{outer}")
}
