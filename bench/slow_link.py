"""A TCP proxy on loopback that delays both directions, as a link to another region does. Bandwidth is not limited.

Usage: slow_link.py LISTEN_PORT TARGET_PORT DELAY_SECONDS
"""

import asyncio
import sys
import time
from contextlib import suppress

CHUNK_BYTES = 1 << 20


async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    """Copies one direction. Reading goes on while earlier chunks wait, so their delays overlap."""
    chunks: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def read() -> None:
        with suppress(OSError):
            while chunk := await reader.read(CHUNK_BYTES):
                chunks.put_nowait((time.monotonic() + delay, chunk))
        chunks.put_nowait((time.monotonic() + delay, b""))

    reading = asyncio.create_task(read())
    with suppress(OSError):
        while True:
            due, chunk = await chunks.get()
            await asyncio.sleep(max(0.0, due - time.monotonic()))
            if not chunk:
                break
            writer.write(chunk)
            await writer.drain()
    reading.cancel()
    writer.close()


async def serve(listen_port: int, target_port: int, delay: float) -> None:
    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        # The TCP handshake costs a round trip too.
        await asyncio.sleep(2 * delay)
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", target_port, limit=CHUNK_BYTES)
        except OSError:
            to_client.close()
            return
        await asyncio.gather(forward(from_client, to_server, delay), forward(from_server, to_client, delay))

    server = await asyncio.start_server(connect, "127.0.0.1", listen_port, limit=CHUNK_BYTES)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
