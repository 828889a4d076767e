//! Kubernetes names and facts for viptrace.
