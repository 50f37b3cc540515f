"""Real servers on loopback, as fixtures for a conftest.py to import."""

import getpass
import importlib.util
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

_SLURM_PROGRAMS = ("mungekey", "munged", "slurmctld", "slurmd", "sbatch")

# Not importorskip: importing dask_jobqueue would take over Ctrl-C.
needs_jobqueue = pytest.mark.skipif(
    not importlib.util.find_spec("dask_jobqueue"), reason="needs the jobqueue extra"
)


def wait_until(condition, seconds=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """A port below those that the system hands out, so that nothing takes it by chance."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(10_000, 32_000)))
            return probe.getsockname()[1]


def listeners(*processes):
    """The addresses on which these processes accept connections."""
    connections = (each for process in processes for each in process.net_connections())
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


@contextmanager
def running(*command, **options):
    """A child process that is stopped when the block ends."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(word) for word in command], **quiet | options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


class Slurm:
    """SLURM's commands. On loopback, one node has four notional cores, for a driver and workers."""

    def run(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def jobs(self, states="PENDING,RUNNING,COMPLETING"):
        return self.run("squeue", "--noheader", "--format=%i", f"--states={states}").split()

    def restart_soon(self, job):
        """Cut short the two minutes that a requeued job waits.

        Not at once: slurmd fails a job that starts within the second in which it was stopped.
        """
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")

    def cancel_all(self):
        if jobs := self.jobs():
            self.run("scancel", *jobs)
        wait_until(lambda: not self.jobs())

    def cluster_file(self, folder, lines="jobs = 2"):
        """Write a cluster file whose scheduler and workers keep to loopback."""
        path = Path(folder, "cluster.toml")
        path.write_text(
            "[slurm]\n"
            'cores = 1\nmemory = "1GB"\nwalltime = "00:10:00"\n'
            f"shared_temp_directory = '''{folder}/shared'''\n"
            'scheduler_options = { host = "127.0.0.1" }\n'
            'worker_extra_args = ["--host", "127.0.0.1"]\n'
            f"{lines}\n"
        )
        return path


def find_slurm(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not all(map(shutil.which, _SLURM_PROGRAMS)):
        pytest.skip("needs SLURM and munge, which .ci/install-servers installs")


def configure_slurm(folder, site):
    """Write the files of a SLURM with these further lines, and return munged's command."""
    (folder / "state").mkdir()
    (folder / "slurm.conf").write_text(f"""\
ClusterName=test
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
SlurmUser={getpass.getuser()}
SlurmdUser={getpass.getuser()}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
{site}
""")
    subprocess.run(["mungekey", "-c", "-k", folder / "key"], check=True)
    files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
    return "munged", "-F", "-f", f"--socket={folder}/munge", *files


@pytest.fixture
def slurm(monkeypatch):
    """A private SLURM, which this process and its children find through SLURM_CONF."""
    find_slurm(monkeypatch)
    host = socket.gethostname().partition(".")[0]
    if socket.gethostbyname(host) != "127.0.0.1":
        pytest.skip(f"SLURM keeps to loopback only if the name {host} resolves to 127.0.0.1")
    with ExitStack() as stack:
        # Not tmp_path, which can be too long for the name of a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        munged = configure_slurm(
            folder,
            f"SlurmctldHost={host}(127.0.0.1)\n"
            "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny\n"
            f"NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000\n"
            "PartitionName=test Nodes=ALL Default=YES",
        )
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        server = Slurm()
        stack.enter_context(running(*munged))
        wait_until((folder / "munge").exists)
        for daemon in "slurmctld", "slurmd":
            process = psutil.Process(stack.enter_context(running(daemon, "-D")).pid)
            addresses = wait_until(lambda process=process: listeners(process))
            assert {address.ip for address in addresses} == {"127.0.0.1"}
        wait_until(lambda: server.run("sinfo", "--noheader", "--format=%T").strip() == "idle")
        stack.callback(server.cancel_all)
        yield server


def use_moto(monkeypatch, host, port):
    """Turn this process and those that it starts to this S3 alone, and return its command."""
    if not all(map(importlib.util.find_spec, ("moto", "flask", "flask_cors", "s3fs"))):
        pytest.skip("needs moto's server and s3fs, from the dev extra")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": host,
    }.items():
        monkeypatch.setenv(name, value)
    return sys.executable, "-m", "moto.server", "-H", host, "-p", port


@pytest.fixture
def s3(monkeypatch):
    """The URL of an empty bucket, reachable by this process and by those that it starts."""
    with running(*use_moto(monkeypatch, "127.0.0.1", free_port())) as server:
        s3fs = importlib.import_module("s3fs")
        wait_until(lambda: listeners(psutil.Process(server.pid)))
        # A cached instance would keep the endpoint that it was made with.
        s3fs.S3FileSystem.clear_instance_cache()
        bucket = f"faces-{uuid.uuid4().hex[:8]}"
        s3fs.S3FileSystem().mkdir(bucket)
        yield f"s3://{bucket}"
        s3fs.S3FileSystem.clear_instance_cache()
