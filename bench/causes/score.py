#!/usr/bin/env python3
"""Score predicted causes, natures and masking against labels."""

import argparse
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import comb
from typing import Any

Records = dict[str, dict[str, Any]]


def load(path: str) -> Records:
    with open(path, encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    records = {row["id"]: row for row in rows}
    if len(records) != len(rows):
        sys.exit(f"{path}: an id appears more than once")
    return records


def strings(value: object) -> Iterator[str]:
    """Yield every value in a JSON document as text, however deeply nested."""
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    else:
        yield str(value)


def pairs(sizes: Iterable[int]) -> int:
    return sum(comb(size, 2) for size in sizes)


def share(part: int, whole: int) -> float:
    return round(part / whole, 4) if whole else 1.0


def score(labels: Records, predictions: Records, explain: bool) -> dict[str, float]:
    by_cause: dict[str, Counter[str]] = defaultdict(Counter)
    by_group: dict[str, Counter[str]] = defaultdict(Counter)
    leaks: Counter[str] = Counter()
    natures: list[bool] = []
    stated = 0
    for key, label in labels.items():
        prediction = predictions[key]
        cause, group = label["cause"], str(prediction["cause"])
        by_cause[cause][group] += 1
        by_group[group][cause] += 1
        if label["nature"] != "unknown":
            natures.append(prediction.get("nature") == label["nature"])
            stated += prediction.get("nature") != "unknown"
        text = "\n".join(strings(prediction))
        leaks[cause] += sum(secret in text for secret in label["secrets"])

    if explain:
        for cause, groups in sorted(by_cause.items()):
            if len(groups) > 1:
                print(f"split   {cause}: {groups.total()} records, {len(groups)} groups")
        for group, causes in sorted(by_group.items()):
            if len(causes) > 1:
                print(f"merged  {group[:60]!r}: {dict(causes.most_common())}")
        for cause, count in sorted((+leaks).items()):
            print(f"leaked  {cause}: {count}")

    exact = [
        groups.total() for groups in by_cause.values() if len(groups) == 1 and len(by_group[next(iter(groups))]) == 1
    ]
    agreed = pairs(n for groups in by_cause.values() for n in groups.values())
    return {
        "records": len(labels),
        "grouping_accuracy": share(sum(exact), len(labels)),
        "cause_accuracy": share(len(exact), len(by_cause)),
        "pairwise_precision": share(agreed, pairs(c.total() for c in by_group.values())),
        "pairwise_recall": share(agreed, pairs(g.total() for g in by_cause.values())),
        "groups_found": len(by_group),
        "groups_true": len(by_cause),
        "nature_accuracy": share(sum(natures), len(natures)),
        "nature_stated": share(stated, len(natures)),
        "stated_nature_right": share(sum(natures), stated),
        "leaked": leaks.total(),
        "planted": sum(len(label["secrets"]) for label in labels.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", help="NDJSON: id, cause, nature, secrets")
    parser.add_argument("predictions", help="NDJSON: id, cause, nature, error, stack")
    parser.add_argument("--explain", action="store_true", help="list splits, merges, leaks")
    args = parser.parse_args()
    labels, predictions = load(args.labels), load(args.predictions)
    if unmatched := labels.keys() ^ predictions.keys():
        sys.exit(f"{len(unmatched)} ids are in one file only, such as {min(unmatched)}")
    print(json.dumps(score(labels, predictions, args.explain)))


if __name__ == "__main__":
    main()
