//! Tests of the built binary. Those that need a broker or another program are ignored until `scripts/test` has installed it.

mod access;
mod alerts;
mod backtest;
mod bull;
mod bullmq;
mod classify;
mod config;
mod contract;
mod daemon;
mod demo;
mod docs;
mod events;
mod install;
mod kafka;
mod ledgers;
mod letters;
mod limits;
mod monitoring;
mod names;
mod polled;
mod rabbitmq;
mod recovery;
mod sqs;
mod support;
mod throttle;
mod web;
