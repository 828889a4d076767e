//! Counts results across test programs, and notices a test that every one of them passed over.

use std::collections::BTreeSet;

/// How much of a failed test's report is repeated.
const REASON_LINES: usize = 4;
const REASON_WIDTH: usize = 300;

#[derive(Default)]
pub(super) struct Tally {
    pub passed: usize,
    pub failures: Vec<String>,
    /// The heading and the first lines of each failed test's report.
    pub reasons: Vec<String>,
    lines_wanted: usize,
    ran: BTreeSet<String>,
    ignored: BTreeSet<String>,
}

impl Tally {
    /// Takes one line of libtest's output, `test [NOTE] NAME ... RESULT`, from the stage `stage`.
    pub(super) fn read(&mut self, stage: &str, line: &str) {
        self.note_reason(line);
        let Some((name, result)) = line.strip_prefix("test ").and_then(|l| l.split_once(" ... "))
        else {
            return;
        };
        let noted = name.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let name = noted.map_or(name, |(_, name)| name).trim().to_owned();
        match result.split([' ', ',']).next() {
            Some("ok") => self.passed += 1,
            Some("FAILED") => self.failures.push(format!("{stage}: {name}")),
            // An ignored example in the documentation is not a test.
            Some("ignored") if !name.contains("(line ") => {
                self.ignored.insert(name);
                return;
            }
            _ => return,
        }
        self.ran.insert(name);
    }

    fn note_reason(&mut self, line: &str) {
        self.lines_wanted = match line {
            "" => return,
            "failures:" => 0,
            _ if line.starts_with("---- ") && line.ends_with(" ----") => 1 + REASON_LINES,
            _ => self.lines_wanted.saturating_sub(1),
        };
        if self.lines_wanted > 0 {
            self.reasons.push(line.chars().take(REASON_WIDTH).collect());
        }
    }

    pub(super) fn never_ran(&self) -> Vec<String> {
        self.ignored.difference(&self.ran).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(output: &str) -> Tally {
        let mut tally = Tally::default();
        output.lines().for_each(|line| tally.read("host", line));
        tally
    }

    #[test]
    fn counts_results_and_nothing_else() {
        let tally = tally(
            "running 3 tests\ntest a::b ... ok\ntest c   ... FAILED\ntest d ... ignored, root\n\
             test result: FAILED. 1 passed; 1 failed",
        );
        assert_eq!(tally.passed, 1);
        assert_eq!(tally.failures, ["host: c"]);
    }

    #[test]
    fn keeps_the_start_of_each_failures_report() {
        let tally = tally(
            "failures:\n\n---- a ----\n1\n2\n3\n4\n5\n\n---- b stdout ----\n\nwhy\n\nfailures:\n  a\n  b",
        );
        assert_eq!(tally.reasons, ["---- a ----", "1", "2", "3", "4", "---- b stdout ----", "why"]);
    }

    #[test]
    fn a_test_must_run_somewhere() {
        let tally = tally(
            "test [needs Ipvs] a ... ignored\ntest [needs Ipip] b  ... ignored\ntest a ... ok\n\
             test src/lib.rs - f (line 3) ... ignored",
        );
        assert_eq!(tally.never_ran(), ["b"]);
    }
}
