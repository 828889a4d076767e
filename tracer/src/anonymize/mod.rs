//! Replaces addresses and names in records.
