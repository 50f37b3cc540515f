"""A scheduler in this process, with workers in the jobs of a queue system."""

import logging
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

import dask
import yaml
from distributed import Scheduler, Security, SpecCluster

from distlbp.cluster.cluster_file import ClusterFile
from distlbp.cluster.deaths import CountWaves
from distlbp.cluster.job_scripts import job_class, option, worker_job
from distlbp.cluster.jobs import JobKeeper
from distlbp.cluster.settings import LOOPBACK_HTTP
from distlbp.errors import DistlbpError
from distlbp.locations import Location
from distlbp.runtime.progress import log
from distlbp.stores.temporary import temporary_folder


def start_queued(stack: ExitStack, description: ClusterFile) -> tuple[SpecCluster, JobKeeper]:
    """Start a scheduler with TLS and begin to submit jobs. `stack` cancels and removes all."""
    command = job_class(description).submit_command
    if not shutil.which(command):
        raise DistlbpError(
            f"{description.location} describes a {str(description.system).upper()} cluster, but "
            f"this machine has no {command} command. Run distlbp on the cluster's login node."
        )
    with _writing_in(option(description, "shared_temp_directory") or "~/.cache/distlbp") as parent:
        logs = shared = stack.enter_context(temporary_folder(parent))
    if kept := option(description, "log_directory"):
        with _writing_in(kept) as parent:
            logs = Path(tempfile.mkdtemp(prefix="distlbp-", dir=parent))
        log.info("Workers' logs: %s", logs)
    security = Security.temporary()
    settings = _write_worker_settings(shared, security)

    cluster = _start_scheduler(description, security)
    stack.callback(cluster.close)
    scheduler = cast(Scheduler, cluster.scheduler)
    scheduler.add_plugin(CountWaves(scheduler))
    address = scheduler.contact_address or scheduler.address
    keeper = JobKeeper(
        description,
        scheduler,
        logs,
        lambda name, path: worker_job(description, name, address, settings, path),
    )
    cluster.sync(keeper.start)
    stack.callback(cluster.sync, keeper.stop)
    port = scheduler.service_ports["dashboard"]
    log.info("Dashboard: http://127.0.0.1:%d/status on %s", port, socket.gethostname())
    return cluster, keeper


@contextmanager
def _writing_in(parent: str) -> Iterator[str]:
    location = Location.of(os.path.expandvars(parent))
    try:
        location.make_folder()
        yield location.url
    except OSError as error:
        raise DistlbpError(
            f"Cannot make a folder in {location}: {error.strerror}. The cluster file's "
            "shared_temp_directory and log_directory must be folders that every node can write."
        ) from error


def _write_worker_settings(folder: Path, security: Security) -> Path:
    """Write this process's Dask configuration, with the credentials, for workers to read."""
    certificate, key, settings = folder / "cert.pem", folder / "key.pem", folder / "dask.yaml"
    credentials = security.get_tls_config_for_role("worker")
    Location.of(certificate).write(credentials["cert"].encode())
    Location.of(key).write(credentials["key"].encode())
    pair = {"cert": str(certificate), "key": str(key)}
    tls = {"ca-file": str(certificate), "worker": pair, "client": pair}
    merged = dask.config.merge(
        dask.config.get("distributed"), {"comm": {"require-encryption": True, "tls": tls}}
    )
    Location.of(settings).write(yaml.safe_dump({"distributed": merged}).encode())
    return settings


def _start_scheduler(description: ClusterFile, security: Security) -> SpecCluster:
    options = {"protocol": "tls://", "port": 0, "dashboard_address": LOOPBACK_HTTP}
    options |= description.options.get("scheduler_options", {})
    if "host" not in options:
        options.setdefault("interface", option(description, "interface"))
    try:
        return SpecCluster(
            scheduler={
                "cls": Scheduler,
                "options": {**options, "security": security, "dashboard": True},
            },
            security=security,
            silence_logs=logging.CRITICAL + 1,
        )
    except RuntimeError as error:
        raise DistlbpError(
            f"The scheduler did not start: {error.__cause__ or error}. "
            f"Check interface and scheduler_options in {description.location}."
        ) from error
