"""A script for worker jobs: print the address at which this node reaches the driver.

A login node has several networks, and only a node can tell which of them it is on. The script
needs only Python's own library, so a node with the wrong distlbp still gets as far as the checks.
"""

import asyncio
import socket
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

CERTIFICATE, KEY = "cert.pem", "key.pem"
_SECONDS_TO_ANSWER = 10


def find_driver(addresses: list[str], credentials: Path, seconds: float) -> str | None:
    """The best of `addresses` that answers with this run's certificate within `seconds`."""
    context = ssl.create_default_context(cafile=credentials / CERTIFICATE)
    context.load_cert_chain(credentials / CERTIFICATE, credentials / KEY)
    context.check_hostname = False
    best_first = sorted(addresses, key=_is_on_nodes_network, reverse=True)
    deadline = time.monotonic() + seconds
    while not (found := asyncio.run(_first_to_answer(best_first, context))):
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    return found


def _is_on_nodes_network(address: str) -> bool:
    """Whether the way there starts from the address that this node's name stands for.

    Workers listen where that way starts. Other nodes must reach them, as the queue does by name.
    """
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((urlsplit(address).hostname, urlsplit(address).port))  # It sends nothing.
        return route.getsockname()[0] in socket.gethostbyname_ex(socket.gethostname())[2]
    return False


async def _first_to_answer(addresses: list[str], context: ssl.SSLContext) -> str | None:
    async def answers(address: str) -> bool:
        url = urlsplit(address)
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                _, writer = await asyncio.open_connection(url.hostname, url.port, ssl=context)
        except OSError:
            return False
        writer.transport.abort()
        return True

    attempts = {address: asyncio.create_task(answers(address)) for address in addresses}
    for address, attempt in attempts.items():
        if await attempt:
            return address
    return None


if __name__ == "__main__":
    patience, *offered = sys.argv[1:]
    if not (chosen := find_driver(offered, Path(__file__).parent, float(patience))):
        sys.exit(
            f"{socket.gethostname()} reaches the driver at none of {', '.join(offered)}. If a "
            "firewall is in the way, set scheduler_options.port in the cluster file to an open one."
        )
    print(chosen)
