"""HTTP requests to dlqd. Each has a connection of its own, so a forked process never shares one with its parent."""

import http.client
import ssl
from typing import NamedTuple
from urllib.parse import urlsplit

MAX_ANSWER_BYTES = 16 << 20


class RefusedRequest(OSError):
    """An answer that says that the request is wrong. Sending it again would not help."""


class Answer(NamedTuple):
    body: bytes
    revision: str


class Connection:
    def __init__(self, url: str, token: str | None) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must be an http or https address")
        self.host = parts.netloc.rpartition("@")[2]
        self._base_path = parts.path.rstrip("/")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        # A token that is read from a file often ends with a line break.
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def request(self, path: str, timeout: float, body: str | None = None) -> Answer:
        """Sends a GET, or a POST if there is a body."""
        connection = (
            http.client.HTTPSConnection(self.host, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self.host, timeout=timeout)
        )
        try:
            connection.request("POST" if body else "GET", self._base_path + path, body, self._headers)
            reply = connection.getresponse()
            content = reply.read(MAX_ANSWER_BYTES)
        finally:
            connection.close()
        if reply.status >= 300:
            message = f"it answered {reply.status} {content[:300].decode(errors='replace')}"
            raise RefusedRequest(message) if reply.status < 500 else OSError(message)
        return Answer(content, reply.getheader("dlqd-revision", ""))
