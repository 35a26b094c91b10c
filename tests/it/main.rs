//! Tests of the built binary. Those that need a broker or another program are ignored until `scripts/test` has installed it.

mod backtest;
mod bullmq;
mod classify;
mod contract;
mod install;
mod kafka;
mod monitoring;
mod rabbitmq;
mod support;
mod throttle;
mod web;
