apiVersion: v2
name: dlqd
description: Watches dead letter queues, and tells you what broke, why, and which deploy did it
type: application
# Both versions are the crate's. A test checks that.
version: 0.2.0
appVersion: 0.2.0
