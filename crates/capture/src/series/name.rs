//! What a file's name says of its rotation.
//!
//! `tcpdump -G` passes the name through strftime, and `-C` appends a count to it, which is left out for the first
//! file unless `-W` is given. editcap and dumpcap put a count and a time before the extension.

use std::path::{Path, PathBuf};

/// A short number after one of these is a machine's.
const MACHINES: [&str; 8] = ["node", "worker", "host", "master", "server", "plane", "pod", "vm"];
/// With this many digits, a number is a year, a time or a count, whatever comes before it.
const LONG: usize = 4;

pub(super) struct FileName {
    /// The same for all files of a rotation.
    pub pattern: (PathBuf, String),
    /// The numbers that the pattern leaves out. The last is `-C`'s, and may be empty.
    pub numbers: Vec<String>,
    /// The numbers of machines, anywhere in the path.
    pub machines: Vec<String>,
    pub path: String,
}

impl FileName {
    pub(super) fn of(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (mut pattern, mut numbers, mut count) = (String::new(), Vec::new(), "");
        let mut runs = runs(name.trim_end_matches(".gz")).peekable();
        while let Some((text, number)) = runs.next() {
            pattern += text;
            match number.len() {
                _ if is_machine(text, number) => pattern += number,
                _ if runs.peek().is_none() => count = number,
                // strftime pads its numbers.
                ..2 => pattern += number,
                _ => {
                    pattern.push('%');
                    numbers.push(number.to_owned());
                }
            }
        }
        numbers.push(count.to_owned());
        let folder = path.parent().map(Path::to_owned).unwrap_or_default();
        let path = path.to_string_lossy().into_owned();
        let machines = self::runs(&path).filter(|(text, number)| is_machine(text, number));
        let machines = machines.map(|(_, number)| number.to_owned()).collect();
        Self { pattern: (folder, pattern), numbers, machines, path }
    }

    /// How many bytes two paths have in the same place.
    pub(super) fn likeness(&self, other: &Self) -> usize {
        self.path.bytes().zip(other.path.bytes()).filter(|(one, other)| one == other).count()
    }
}

fn is_machine(before: &str, number: &str) -> bool {
    let word = before.trim_end_matches(['-', '_']).to_lowercase();
    (1..LONG).contains(&number.len()) && MACHINES.iter().any(|machine| word.ends_with(machine))
}

/// Each stretch of other characters, with the digits that follow it.
fn runs(mut rest: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let mut take = |is_digit: bool| {
            let end = rest.find(|it: char| it.is_ascii_digit() != is_digit).unwrap_or(rest.len());
            let (taken, after) = rest.split_at(end);
            rest = after;
            taken
        };
        Some((take(false), take(true))).filter(|run| *run != ("", ""))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rotations_names_share_a_pattern() {
        for (one, other, is_same) in [
            ("dump.pcap", "./dump.pcap12.gz", true),
            ("dump.pcap00", "dump.pcap01", true),
            ("node1-1700000000.pcap", "node1-1700000060.pcap1", true),
            ("d-2026-03-01_23:59:00.pcap", "d-2026-03-02_00:00:00.pcap", true),
            ("p_00000_20260301235900.pcapng", "p_00001_20260302000000.pcapng", true),
            ("n1.pcap", "n2.pcap", false),
            ("worker-10.pcap", "worker-11.pcap", false),
            ("node1-1700000000.pcap", "node2-1700000060.pcap", false),
            ("a/dump.pcap", "b/dump.pcap", false),
        ] {
            let [first, second] = [one, other].map(|it| FileName::of(Path::new(it)).pattern);
            assert_eq!(first == second, is_same, "{one} {other}");
        }
    }
}
