//! The command line.

pub mod backtest;
pub mod classify;
pub mod output;
