"""A scheduler that is already running."""

import os
from contextlib import ExitStack
from typing import Any

from distributed import Client, Security

from distlbp.cluster.client import Connection
from distlbp.errors import DistlbpError
from distlbp.locations import Location, PathLike

_MOST_SECONDS_TO_ANSWER = 30


def join(
    stack: ExitStack,
    address: str,
    wait: float,
    ca_file: PathLike | None,
    cert: PathLike | None,
    key: PathLike | None,
) -> Client:
    """Connect to `address`. TLS files that are not given come from Dask's configuration."""
    given = {"tls_ca_file": ca_file, "tls_client_cert": cert, "tls_client_key": key}
    files = {name: Location.of(path).url for name, path in given.items() if path is not None}
    for path in files.values():
        if not os.path.isfile(path):
            raise DistlbpError(f"The TLS file {path} does not exist.")
    security: Any = Security(**files)
    has_credentials = bool(security.tls_ca_file and security.tls_client_cert)
    if "://" not in address:
        address = f"{'tls' if has_credentials or files else 'tcp'}://{address}"
    if address.startswith("tls://") and not has_credentials:
        raise DistlbpError(
            f"The scheduler {address} needs TLS credentials: a CA file, a certificate and its "
            "key. Give --tls-ca-file, --tls-cert and --tls-key, or set distributed.comm.tls in "
            "Dask's configuration."
        )
    try:
        timeout = min(wait, _MOST_SECONDS_TO_ANSWER)
        return Connection(address, stack, security=security, timeout=timeout)
    except (OSError, RuntimeError, ValueError) as error:
        raise DistlbpError(
            f"Cannot join the scheduler {address}: {str(error).rstrip('.')}. Check that it runs, "
            "its address (such as tls://head:8786) and the TLS credentials."
        ) from error
