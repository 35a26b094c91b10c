#!/usr/bin/env python3
"""Write a simulated DLQ history (events.ndjson) and the incidents planted in it (truth.json)."""

import argparse
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

EPOCH = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
DAY = 1440  # Every time and rate below is in minutes.
WARM_UP = 3 * DAY
SERVICES = ["billing", "orders", "mail", "search", "media", "ledger", "crm", "exports"]
VERBS = ["create", "sync", "notify", "refund", "index"]
NOUNS = [
    "invoice",
    "address",
    "coupon",
    "tenant",
    "currency",
    "locale",
    "parcel",
    "contract",
    "avatar",
    "receipt",
    "webhook",
    "session",
    "carrier",
    "catalog",
    "discount",
    "warehouse",
    "schedule",
    "payout",
    "region",
    "profile",
]
SHAPES = [
    ("TypeError", "Cannot read properties of undefined (reading '{a}_{b}')"),
    ("ValidationError", "{a} {id} has no {b}"),
    ("NotFoundError", "{a} {b} {id} does not exist"),
    ("DatabaseError", 'duplicate key value violates unique constraint "{a}_{b}_key"'),
    ("TimeoutError", "{a} {b} lookup timed out after {id}ms"),
]

Cause = tuple[str, str]

# The errors that the clients of one dependency see while it is down. The first is also what a wrong address gives.
DEPENDENCIES: list[list[Cause]] = [
    [
        ("Error", "connect ECONNREFUSED 10.0.3.7:5432"),
        ("DatabaseError", "terminating connection due to administrator command"),
        ("DatabaseError", "the database system is shutting down"),
        ("Error", "Connection terminated unexpectedly"),
    ],
    [("Error", "connect ECONNREFUSED 10.0.4.2:6379"), ("Error", "read ECONNRESET"), ("Error", "write EPIPE")],
    [("Error", "connect ECONNREFUSED 10.0.9.1:7700"), ("Error", "socket hang up")],
]


@dataclass
class JobType:
    service: str
    name: str
    rate: np.ndarray
    causes: list[Cause]
    clump: float
    busy: list[tuple[float, float]] = field(default_factory=list)

    @property
    def queue(self) -> str:
        return f"{self.service}-jobs"


def stamp(minute: float) -> str:
    moment = datetime.fromtimestamp(EPOCH + minute * 60, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class World:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.length = args.days * DAY
        self.events: list[tuple[float, dict[str, Any]]] = []
        self.incidents: list[dict[str, Any]] = []
        self.outages: list[dict[str, Any]] = []
        self.bursts: list[dict[str, Any]] = []
        self.deploys: dict[str, list[float]] = {service: [] for service in SERVICES}
        self.trouble: list[tuple[str, float]] = []
        self.unused = [(s, a, b) for s in SHAPES for a in NOUNS for b in NOUNS if a != b]
        self.rng.shuffle(self.unused)
        self.jobs = [self.job_type(service, verb) for service in SERVICES for verb in VERBS]

    def log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def pick(self, items: list[Any]) -> Any:
        return items[self.rng.integers(len(items))]

    def new_cause(self) -> Cause:
        (error_class, text), a, b = self.unused.pop()
        return error_class, text.format(a=a, b=b, id="{id}")

    def traffic(self) -> np.ndarray:
        """A stretch of half-hourly demand, with a daily and weekly rhythm; mean 1."""
        if self.args.traffic:
            counts = np.loadtxt(self.args.traffic, delimiter=",", skiprows=1, usecols=1)
        else:
            days = np.arange(10_000) / 48
            daily = 1 - 0.55 * np.cos(2 * np.pi * (days - 0.17)) - 0.25 * np.cos(4 * np.pi * (days - 0.17))
            counts = daily * (1 + 0.12 * np.sin(2 * np.pi * days / 7))
        start = self.rng.integers(len(counts) - self.length // 30 - 1)
        curve = np.interp(np.arange(self.length) / 30 + start, np.arange(len(counts)), counts)
        return np.asarray(curve / curve.mean())

    def job_type(self, service: str, verb: str) -> JobType:
        level = 0.0 if self.rng.random() < 0.2 else self.log_uniform(0.002, 3)
        knots = self.rng.normal(0, self.args.wobble, self.length // 30 + 2)
        wobble = np.exp(np.interp(np.arange(self.length) / 30, np.arange(len(knots)), knots))
        causes = [self.new_cause() for _ in range(self.rng.integers(1, 5))]
        clump = 1.0 if self.rng.random() < 0.5 else self.rng.uniform(1, self.args.clump)
        return JobType(service, f"{service}.{verb}", level * self.traffic() * wobble, causes, clump)

    def emit(self, job: JobType, minute: float, cause: Cause) -> None:
        error = cause[1].format(id=self.rng.integers(1000, 10**6))
        event = {"type": "dead_letter", "queue": job.queue, "job_type": job.name}
        self.events.append((minute, event | {"error_class": cause[0], "error": error}))

    def arrivals(self, rate: np.ndarray, start: float = 0) -> np.ndarray:
        minutes = np.repeat(np.arange(len(rate)), self.rng.poisson(rate))
        return start + minutes + self.rng.random(len(minutes))

    def background(self, job: JobType) -> None:
        """Everyday failures: known causes that arrive in clumps, and the odd one-off error."""
        weights = 1 / np.arange(1, len(job.causes) + 1)
        for minute in self.arrivals(job.rate / job.clump):
            cause = job.causes[self.rng.choice(len(weights), p=weights / weights.sum())]
            for _ in range(self.rng.geometric(1 / job.clump)):
                self.emit(job, minute + self.rng.uniform(0, 0.1), cause)
        for minute in self.arrivals(np.full(self.length, 0.5 / DAY)):
            self.emit(job, minute, self.new_cause())

    def nightly_batch(self, job: JobType) -> None:
        """A scheduled run that dead-letters a similar pile at the same time every day."""
        at, size = self.rng.uniform(30, DAY - 30), self.log_uniform(15, 150)
        for day in range(self.args.days):
            start = day * DAY + at + self.rng.uniform(0, 3)
            job.busy.append((start - 15, start + 25))
            for offset in self.rng.uniform(0, 8, self.rng.poisson(size * self.rng.uniform(0.7, 1.3))):
                self.emit(job, start + offset, job.causes[0])

    def recurring_bursts(self, job: JobType) -> None:
        """A known cause bursts four times a day at no fixed time, and recovers. The sizes have a Pareto tail."""
        for start in np.sort(self.arrivals(np.full(self.length - 10, 4 / DAY))):
            size, minutes = int(20 * (1 + self.rng.pareto(1.5))), self.log_uniform(0.5, 8)
            for offset in self.rng.uniform(0, minutes, size):
                self.emit(job, start + offset, job.causes[0])
            place = {"queue": job.queue, "job_type": job.name}
            self.bursts.append(place | {"size": size, "start": stamp(start), "end": stamp(start + minutes)})

    def shared_outage(self) -> None:
        """A dependency fails for a third of the job types, mostly just after a deploy that has nothing to do with it."""
        start = self.rng.uniform(WARM_UP, self.length - 300)
        while any(self.troubled(service, start) or self.troubled(service, start + 30) for service in SERVICES):
            start = self.rng.uniform(WARM_UP, self.length - 300)
        minutes, errors = self.log_uniform(1, 15), self.pick(DEPENDENCIES)
        jobs = [self.jobs[index] for index in self.rng.choice(len(self.jobs), len(self.jobs) // 3, replace=False)]
        for job in jobs:
            for offset in self.rng.uniform(0, minutes, self.rng.poisson(minutes * self.log_uniform(2, 60))):
                self.emit(job, start + offset, errors[0] if self.rng.random() < 0.6 else self.pick(errors))
        deployed_at, kind = start - self.rng.uniform(0, 5), self.rng.integers(3)
        if kind == 0:
            self.deploy(self.pick(jobs).service, deployed_at)
        elif kind == 1:  # A deploy that names no queues may affect any.
            version = f"{self.rng.integers(16**7):07x}"
            self.events.append((deployed_at, {"type": "deploy", "service": "website", "version": version}))
        self.trouble += [(service, start) for service in SERVICES]
        places = [[job.queue, job.name] for job in jobs]
        self.outages.append({"job_types": places, "start": stamp(start), "end": stamp(start + minutes)})

    def deploy(self, service: str, minute: float) -> str:
        self.deploys[service].append(minute)
        version = f"{self.rng.integers(16**7):07x}"
        queues = [f"{service}-jobs"]
        self.events.append((minute, {"type": "deploy", "service": service, "version": version, "queues": queues}))
        return version

    def troubled(self, service: str, minute: float) -> bool:
        """Whether a deploy at this minute would make the blame for some incident ambiguous."""
        return any(name == service and start - 60 < minute < start + 150 for name, start in self.trouble)

    def free_slot(self) -> tuple[JobType, float]:
        while True:
            job, start = self.pick(self.jobs), self.rng.uniform(WARM_UP, self.length - 300)
            calm = all(not start - 90 < at < start + 150 for at in self.deploys[job.service])
            calm = calm and not any(self.troubled(job.service, start + lag) for lag in (-30, 0, 120))
            if calm and all(start + 240 < low or high + 120 < start for low, high in job.busy):
                job.busy.append((start, start + 150))
                return job, start

    def incident(self, kind: str) -> None:
        job, start = self.free_slot()
        minutes = int(self.rng.uniform(30, 120))
        usual = float(job.rate[int(start) : int(start) + minutes].mean())
        record: dict[str, Any] = {"kind": kind, "queue": job.queue, "job_type": job.name}
        if kind == "regression":
            if self.rng.random() < 0.4:  # A harmless deploy just before the bad one.
                self.deploy(job.service, start - self.rng.uniform(5, 25))
            record["version"] = self.deploy(job.service, start)
            start += self.rng.uniform(0, 8)
            self.deploy(job.service, start + minutes)
        elif self.rng.random() < 0.4:  # Another service's deploy is not the cause.
            idle = [name for name in SERVICES if name != job.service and not self.troubled(name, start)]
            self.deploy(self.pick(idle), start - self.rng.uniform(0, 5))
        if self.rng.random() < (0.75 if kind == "regression" else 0.4):
            cause, extra = self.new_cause(), self.log_uniform(0.4, 20)
        else:
            cause = self.pick(job.causes)
            extra = max(usual * self.log_uniform(4, 20), self.log_uniform(0.5, 10))
        if kind == "regression" and self.args.outages and self.rng.random() < 0.1:  # It breaks a connection string.
            cause = self.pick(DEPENDENCIES)[0]
        rate = np.full(minutes, extra)
        if self.rng.random() < 0.25:
            rate *= np.minimum(1, np.arange(1, minutes + 1) / 10)
        deaths = np.sort(self.arrivals(rate, start))
        for minute in deaths:
            self.emit(job, minute, cause)
        if len(deaths) > 3 and self.rng.random() < 0.4:  # Nor is a deploy that lands just after the onset.
            self.deploy(job.service, max(deaths[2], start + 1) + self.rng.uniform(0, 2))
        self.trouble.append((job.service, start))
        words = [noun for noun in NOUNS if noun in cause[1]]
        self.incidents.append(record | {"cause_words": words, "start": stamp(start), "end": stamp(start + minutes)})

    def build(self) -> None:
        for job in self.jobs:
            self.background(job)
        for index in self.rng.choice(len(self.jobs), self.args.batches, replace=False):
            self.nightly_batch(self.jobs[index])
        for index in self.rng.choice(len(self.jobs), self.args.bursty, replace=False):
            self.recurring_bursts(self.jobs[index])
        for _ in range(self.args.outages):
            self.shared_outage()
        for kind in ["regression", "spike"] * self.args.incidents:
            self.incident(kind)
        for service in SERVICES:
            for minute in self.arrivals(np.full(self.length, 4 / DAY)):
                if not self.troubled(service, minute):
                    self.deploy(service, minute)

    def write(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        with (out / "events.ndjson").open("w") as file:
            for line, (minute, event) in enumerate(sorted(self.events, key=lambda pair: pair[0])):
                identity = {"id": str(line)} if event["type"] == "dead_letter" else {}
                file.write(json.dumps({"at": stamp(minute)} | event | identity) + "\n")
        span = {"from": stamp(0), "scored_from": stamp(WARM_UP), "to": stamp(self.length)}
        planted = {"incidents": self.incidents, "outages": self.outages, "bursts": self.bursts}
        (out / "truth.json").write_text(json.dumps(span | planted, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--days", type=int, default=13)
    parser.add_argument("--incidents", type=int, default=40, help="of each kind")
    parser.add_argument("--batches", type=int, default=4, help="job types with a nightly batch")
    parser.add_argument("--outages", type=int, default=6, help="outages of a dependency that many job types share")
    parser.add_argument("--bursty", type=int, default=3, help="job types with a cause that often bursts")
    parser.add_argument("--wobble", type=float, default=0.25, help="log-scale drift of the usual rate")
    parser.add_argument("--clump", type=float, default=3, help="largest mean size of a clump")
    parser.add_argument("--traffic", type=Path, help="a CSV of time and half-hourly demand, in place of a formula")
    world = World(parser.parse_args())
    world.build()
    world.write(world.args.out)


if __name__ == "__main__":
    main()
