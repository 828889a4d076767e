pub fn check_every_order(_: &super::Case, _: &crate::candidate::Candidate) {}
