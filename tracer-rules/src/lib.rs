//! Reads, prints and evaluates a node's netfilter rules.
