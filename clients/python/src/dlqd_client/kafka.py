"""Makes a confluent-kafka `Producer` obey dlqd's throttles."""

from collections.abc import Callable
from typing import Any

from ._client import BRIEF_WAIT, Client, Wait
from ._leases import Job

# The headers from which dlqd takes a dead letter's job type, in its order. Without them, it takes the topic.
JOB_TYPE_HEADERS = ("ce_type", "__TypeId__")


def describe_record(topic: str, *_: Any, headers: Any = None, **__: Any) -> Job:
    """Names a record as dlqd does by default. It takes the arguments of `Producer.produce`."""
    values = dict(headers or ())
    job_type = next((values[name] for name in JOB_TYPE_HEADERS if values.get(name)), topic)
    return Job(topic, job_type.decode(errors="replace") if isinstance(job_type, bytes) else job_type)


class GuardedProducer:
    """Wraps a producer. `produce` is guarded, and every other method is the producer's own.

    `describe` and `park` are called with the arguments of `produce`. Pass `describe` if dlqd finds the job type
    elsewhere than `describe_record` does, or if records have a version.
    """

    def __init__(
        self,
        producer: Any,
        client: Client | None = None,
        *,
        describe: Callable[..., Job] = describe_record,
        wait: Wait = BRIEF_WAIT,
        park: Callable[..., None] | None = None,
    ) -> None:
        self._producer = producer
        self.produce: Callable[..., None] = (client or Client()).guard(producer.produce, describe, wait, park)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def __len__(self) -> int:
        """The number of records that have not been delivered yet."""
        return len(self._producer)

    def __bool__(self) -> bool:
        return True
