"""Grouping, nature, masking and rate of `dlqd classify`, beside Drain3."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from common import BINARY, ROOT, report, run_parts

CORPUS = ROOT / "bench/causes"
FIXTURE = ROOT / "tests/fixtures/causes/errors.ndjson"
SCORES = [
    "grouping_accuracy",
    "pairwise_precision",
    "pairwise_recall",
    "nature_stated",
    "stated_nature_right",
    "leaked",
    "planted",
]
# Each tool reads enough copies of the corpus that its start-up does not count.
TOOLS = {
    "dlqd": ([BINARY, "classify", "--json"], 200),
    "drain3": ([sys.executable, str(CORPUS / "drain3_baseline.py")], 10),
}


def accuracy(command: Sequence[str], errors: Path, labels: Path, scratch: Path) -> dict[str, object]:
    predictions = scratch / "predictions.ndjson"
    predictions.write_bytes(subprocess.check_output([*command, errors]))
    scores = json.loads(subprocess.check_output([sys.executable, CORPUS / "score.py", labels, predictions]))
    return {name: scores[name] for name in SCORES}


def rate(command: Sequence[str], copies: int, scratch: Path) -> float:
    """Returns the records classified per second, in the best of three runs."""
    corpus, errors = (CORPUS / "errors.ndjson").read_bytes(), scratch / "errors.ndjson"
    errors.write_bytes(corpus * copies)

    def seconds() -> float:
        started = time.perf_counter()
        subprocess.run([*command, errors], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    return corpus.count(b"\n") * copies / min(seconds() for _ in range(3))


def fixture_labels(scratch: Path) -> Path:
    """Writes a file of labels for the test fixture, whose records hold their own labels."""
    labels = scratch / "labels.ndjson"
    records = map(json.loads, FIXTURE.read_bytes().splitlines())
    labels.write_text("".join(json.dumps(record | {"cause": record["label"]}) + "\n" for record in records))
    return labels


def accuracies() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sets = {
            "corpus": (CORPUS / "errors.ndjson", CORPUS / "labels.ndjson"),
            "fixture": (FIXTURE, fixture_labels(scratch)),
        }
        for name, (errors, labels) in sets.items():
            for tool, (command, _) in TOOLS.items():
                report(f"causes of the {name}, {tool}", **accuracy(command, errors, labels, scratch))


def rates() -> None:
    with tempfile.TemporaryDirectory() as folder:
        by_tool = {tool: round(rate(command, copies, Path(folder))) for tool, (command, copies) in TOOLS.items()}
        report("classify, records a second", **by_tool, ratio=by_tool["dlqd"] / by_tool["drain3"])


if __name__ == "__main__":
    run_parts({"accuracy": accuracies, "rate": rates})
