//! What a node is, without traffic.
