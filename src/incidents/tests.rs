//! Tests of grouping: which alerts are one incident, and which ids and keys it gets.
