"""Makes a producer obey dlqd's throttles. `Client` guards any publish call.

The modules `dlqd_client.celery` and `dlqd_client.kafka` have wrappers for Celery and confluent-kafka.
"""

from ._client import Client, ThrottledError, Wait
from ._leases import Job, Lease

__all__ = ["Client", "Job", "Lease", "ThrottledError", "Wait"]
