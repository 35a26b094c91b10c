"""Makes a Celery application obey dlqd's throttles."""

from collections.abc import Callable
from typing import Any

from celery.signals import worker_process_shutdown  # type: ignore[import-not-found, import-untyped, unused-ignore]

from ._client import BRIEF_WAIT, Client, Wait
from ._leases import Job


def guard_celery(
    app: Any,
    client: Client | None = None,
    *,
    wait: Wait = BRIEF_WAIT,
    park: Callable[..., Any] | None = None,
    queue_prefix: str = "",
) -> None:
    """Guards every task that the application sends: `delay`, `apply_async`, `send_task`, chains and groups.

    The job type is the task's name, and the queue is the one that Celery routes it to. dlqd calls a queue outside the
    default vhost "vhost/queue". For those, set `queue_prefix` to "vhost/".
    `park` is called with the arguments of `Celery.send_task`.
    """
    chosen_client = client or Client()
    send_task = app.send_task

    def describe(name: str, args: Any = None, kwargs: Any = None, *_: Any, **options: Any) -> Job:
        router = options.get("router") or app.amqp.router
        route = router.route(options, options.get("route_name") or name, args, kwargs, options.get("task_type"))
        queue = route["queue"].name if route.get("queue") else route.get("routing_key") or app.conf.task_default_queue
        return Job(queue_prefix + queue, name)

    guarded_send_task = chosen_client.guard(send_task, describe, wait, park)

    def send_new_task_or_retry(*args: Any, **options: Any) -> Any:
        # A retry is not a new job. Counting it would make the share of failing jobs look smaller.
        send = send_task if options.get("retries") else guarded_send_task
        return send(*args, **options)

    def send_last_report(**_: Any) -> None:
        chosen_client.close()

    app.send_task = send_new_task_or_retry
    # A prefork child ends without running Python's exit handlers.
    worker_process_shutdown.connect(send_last_report, weak=False)
