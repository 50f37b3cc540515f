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

CERTIFICATE = "cert.pem"
KEY = "key.pem"
_SECONDS_TO_ANSWER = 10


def find_driver(addresses: list[str], credentials: Path, seconds: float) -> str | None:
    """The best of `addresses` that answers with this run's certificate within `seconds`."""
    context = ssl.create_default_context(cafile=credentials / CERTIFICATE)
    context.load_cert_chain(credentials / CERTIFICATE, credentials / KEY)
    context.check_hostname = False
    best_first = sorted(addresses, key=_is_on_nodes_network, reverse=True)
    deadline = time.monotonic() + seconds
    while True:
        found = asyncio.run(_first_to_answer(best_first, context))
        if found or time.monotonic() > deadline:
            return found
        time.sleep(1)


def _is_on_nodes_network(address: str) -> bool:
    """Whether the route to `address` starts at an address that this node's name resolves to.

    Workers listen where that route starts. Other nodes must reach them there, and the network of
    the nodes' names is one that works, since the queue system uses it.
    """
    url = urlsplit(address)
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((url.hostname, url.port))  # This sends nothing.
        _, _, own_addresses = socket.gethostbyname_ex(socket.gethostname())
        return route.getsockname()[0] in own_addresses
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
    timeout, *offered = sys.argv[1:]
    chosen = find_driver(offered, Path(__file__).parent, float(timeout))
    if not chosen:
        sys.exit(
            f"{socket.gethostname()} reaches the driver at none of {', '.join(offered)}. If a "
            "firewall is in the way, set scheduler_options.port in the cluster file to an open one."
        )
    print(chosen)
