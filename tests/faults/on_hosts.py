"""What the tests run on a test host, as ``python on_hosts.py FUNCTION ARGUMENTS``."""

import json
import socket
import ssl
import sys
import time
from pathlib import Path


def knock(credentials, *addresses):
    """Print how each address answers a caller with no key, and one with the run's key."""

    def answer(address, context=None):
        host, port = address.split(":")
        try:
            connection = socket.create_connection((host, int(port)), timeout=60)
        except ConnectionRefusedError:
            return "closed"
        try:
            with context.wrap_socket(connection) if context else connection as stream:
                if not context:
                    stream.sendall(b"GET /health HTTP/1.0\r\n\r\n")
                # Dask greets whoever it lets in. A TLS alert begins with the byte 21.
                return "refused" if stream.recv(1) in (b"", b"\x15") else "served"
        except (ssl.SSLError, ConnectionError):
            return "refused"

    certificate, key = Path(credentials, "cert.pem"), Path(credentials, "key.pem")
    keyless, keyed = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    keyless.check_hostname = keyed.check_hostname = False
    keyed.load_cert_chain(certificate, key)
    print(json.dumps({a: [answer(a), answer(a, keyless), answer(a, keyed)] for a in addresses}))


def time_connections(host):
    """Print the shortest round trip to a closed port, in seconds."""
    times = []
    for _ in range(5):
        with socket.socket() as probe:
            probe.settimeout(60)
            start = time.perf_counter()
            probe.connect_ex((host, 9))
            times.append(time.perf_counter() - start)
    print(min(times))


def upload(folder, url):
    import s3fs

    s3fs.S3FileSystem().mkdir(url)
    s3fs.S3FileSystem().put(f"{folder}/", url, recursive=True, batch_size=8)


def download(url, folder):
    import s3fs

    s3fs.S3FileSystem().get(f"{url}/", folder, recursive=True, batch_size=8)


def search_twice(cluster_file, gallery, probes, folder):
    """Write the hits of two searches. The second waits until the first file is taken away."""
    import distlbp

    with distlbp.connect(cluster_file=cluster_file) as client, distlbp.Gallery(gallery) as opened:
        client.wait_for_workers(4)
        for name in "first", "second":
            hits = [probe.hits for probe in opened.search(probes).probes]
            Path(folder, "hits").write_text(json.dumps(hits))
            written = Path(folder, "hits").rename(Path(folder, name))
            while name == "first" and written.exists():
                time.sleep(0.05)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
