//! viptrace's lab and end-to-end tests.
