//! Types that viptrace shares with its probes.
