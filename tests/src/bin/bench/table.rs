//! A Markdown table whose cells gather a sample in each round.

use std::fmt::{self, Display};

pub(crate) struct Table {
    caption: String,
    /// The heading of the rows' names.
    subject: &'static str,
    /// Each with its number of decimals.
    columns: Vec<(&'static str, usize)>,
    rows: Vec<(String, Vec<Vec<f64>>)>,
}

impl Table {
    pub(crate) fn new(
        caption: &str,
        subject: &'static str,
        columns: &[(&'static str, usize)],
    ) -> Self {
        Self { caption: caption.to_owned(), subject, columns: columns.to_vec(), rows: Vec::new() }
    }

    /// Adds a round's samples to a row. Columns at the end may be left out.
    pub(crate) fn add(&mut self, row: &str, samples: impl IntoIterator<Item = f64>) {
        let cells = match self.rows.iter().position(|(name, _)| name == row) {
            Some(index) => &mut self.rows[index].1,
            None => &mut self.rows.push_mut((row.into(), vec![Vec::new(); self.columns.len()])).1,
        };
        cells.iter_mut().zip(samples).for_each(|(cell, sample)| cell.push(sample));
    }
}

/// How many samples at each end lie outside the median's 95% confidence interval. It assumes no distribution:
/// the number of samples below the true median is binomial. Fewer than six reach no such confidence.
fn outliers(samples: usize) -> usize {
    let mut chance = 0.5f64.powi(samples as i32);
    let (mut tail, mut below) = (chance, 0);
    loop {
        chance *= (samples - below) as f64 / (below + 1) as f64;
        tail += chance;
        if tail > 0.025 {
            return below;
        }
        below += 1;
    }
}

fn summarise(samples: &[f64], decimals: usize) -> String {
    let mut sorted: Vec<_> = samples.iter().copied().filter(|it| !it.is_nan()).collect();
    sorted.sort_by(f64::total_cmp);
    let Some(last) = sorted.len().checked_sub(1) else { return String::new() };
    let median = sorted[sorted.len() / 2].midpoint(sorted[last / 2]);
    let outside = outliers(sorted.len());
    match [median, sorted[outside], sorted[last - outside]]
        .map(|value| format!("{value:.decimals$}"))
    {
        [median, low, high] if low == high => median,
        [median, low, high] => format!("{median} ({low} to {high})"),
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.caption)?;
        if self.rows.is_empty() {
            return write!(out, " Nothing was measured.");
        }
        let headings: Vec<_> = self.columns.iter().map(|(heading, _)| *heading).collect();
        write!(out, "\n\n| {} | {} |\n|---|", self.subject, headings.join(" | "))?;
        write!(out, "{}", "---:|".repeat(headings.len()))?;
        for (name, cells) in &self.rows {
            let cells = cells.iter().zip(&self.columns);
            let cells: Vec<_> = cells.map(|(cell, column)| summarise(cell, column.1)).collect();
            write!(out, "\n| {name} | {} |", cells.join(" | "))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_that_the_sign_test_gives() {
        assert_eq!([1, 5, 8, 9, 20, 40, 100].map(outliers), [0, 0, 0, 1, 5, 13, 39]);
        let samples: Vec<_> = (1..=20).map(f64::from).collect();
        assert_eq!(summarise(&samples, 1), "10.5 (6.0 to 15.0)");
    }

    #[test]
    fn a_cell_of_few_samples_is_a_median_with_its_range() {
        let mut table = Table::new("Caption.", "what", &[("odd", 0), ("even", 1), ("same", 0)]);
        table.add("row", [9.0, 4.0, 7.0]);
        table.add("row", [1.0, 1.0]);
        table.add("row", [2.0]);
        assert!(table.to_string().ends_with("\n| row | 2 (1 to 9) | 2.5 (1.0 to 4.0) | 7 |"));
    }
}
