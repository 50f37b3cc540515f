"""A worker job's choice among the driver's addresses."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from distributed import LocalCluster, Security
from servers import free_port

from distlbp.cluster import find_driver


def test_only_an_address_that_answers_with_the_runs_key_is_taken(tmp_path):
    def scheduler(security):
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tls://"}
        options |= {"scheduler_kwargs": {"dashboard": False}, "processes": False}
        return stack.enter_context(LocalCluster(n_workers=0, security=security, **options))

    def find(*addresses):
        # Without site-packages, as it must run whatever a node has installed.
        command = [sys.executable, "-S", script, "0", *addresses]
        return subprocess.run(command, capture_output=True, text=True)

    security, script = Security.temporary(), tmp_path / "find.py"
    script.write_bytes(Path(find_driver.__file__).read_bytes())
    credentials = security.get_tls_config_for_role("worker")
    (tmp_path / find_driver.CERTIFICATE).write_text(credentials["cert"])
    (tmp_path / find_driver.KEY).write_text(credentials["key"])
    with ExitStack() as stack:
        ours, other = (scheduler(s).scheduler_address for s in (security, Security.temporary()))
        closed = f"tls://127.0.0.1:{free_port()}"
        found, missed = find(closed, other, ours), find(closed, other)
    assert (found.returncode, found.stdout, found.stderr) == (0, f"{ours}\n", "")
    assert (missed.returncode, missed.stdout) == (1, "")
    assert f"{socket.gethostname()} reaches the driver at none of {closed}, " in missed.stderr
