"""A site of six hosts with a real SLURM, made of Linux namespaces on one bridge.

Each host has its own name, addresses, processes, temporary folder and kernel cache. All other
folders are shared. The bridge lies in a namespace too, and no host has a route out.

The namespaces have no names. Each lasts as long as its first process, which ends when its pipe
from this one closes, so no process or link outlives the tests, even if they are killed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from servers import Slurm, configure_slurm, find_slurm, use_moto, wait_until

NODES = ("node1", "node2", "node3", "node4")
#: "head" has SLURM's controller and the S3 server, and "login" the driver.
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate(("head", "login", *NODES), 1)}
#: As on real sites, the login node's name stands for an address that the nodes cannot reach,
#: and every host has the same address on a network of its own, as Docker gives it.
OUTSIDE, PRIVATE = "10.78.0.1", "10.79.0.1"
#: Each host mounts a file system of its own here. That also hides the machine's services.
TEMPORARY, CACHE = "/run/tmp", "/run/cache"

_UNSHARE = ("unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child")
# With SIGCHLD ignored, orphans leave no zombies.
_FIRST_PROCESS = ("env", "--ignore-signal=CHLD", "cat")


class Host:
    def __init__(self, stack):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._daemons = []
        self._holder = subprocess.Popen([*_UNSHARE, *_FIRST_PROCESS], **pipes, bufsize=0)
        stack.callback(self.power_off)
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.readline() == b"\n"
        (first,) = psutil.Process(self._holder.pid).children()
        self.pid = first.pid
        #: The words to put before a command, to run it on this host.
        self.entrance = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]
        self.entrance += ["env", f"--chdir={os.getcwd()}", "-u", "NUMBA_CACHE_DIR"]
        self.entrance += [f"TMPDIR={TEMPORARY}", f"XDG_CACHE_HOME={CACHE}"]
        self.run("sh", "-ec", f"mount -n -t tmpfs tmpfs /run; mkdir {TEMPORARY} {CACHE}")

    def run(self, *command, stdin=""):
        words = [*self.entrance, *map(str, command)]
        result = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", stdin="\n".join(commands))

    def start(self, *command):
        """Start a program that runs until the host is powered off. Its input stays open."""
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        words = [*self.entrance, *map(str, command)]
        self._daemons.append(subprocess.Popen(words, stdin=subprocess.PIPE, **streams))

    def path(self, path):
        """Where this process finds a file of the host's own."""
        return Path(f"/proc/{self.pid}/root{path}")

    def sockets(self):
        """What listens here, as (protocol, port, program)."""
        lines = map(str.split, self.run("ss", "-HltunpO").splitlines())
        return [
            (protocol, int(address.rpartition(":")[2]), "".join(users).split('"')[1])
            for protocol, _, _, _, address, _, *users in lines
            if users
        ]

    def power_off(self):
        """Kill every process of the host at once."""
        for process in self._holder, *self._daemons:
            process.stdin.close()
        for process in self._holder, *self._daemons:
            process.wait(60)
        self._holder.stdout.close()


class Site(Slurm):
    """Workers' jobs go to `NODES`, one to each. The partition "drivers" has the other hosts."""

    def __init__(self, stack, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self._switch = Host(stack)
        self.hosts = {name: Host(stack) for name in ADDRESSES}
        self._bridges = dict.fromkeys(ADDRESSES, "switch")
        self._switch.ip("link add switch up type bridge")
        names = ADDRESSES | {"login": OUTSIDE, "localhost": "127.0.0.1"}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for name in ADDRESSES:
            self._set_up(name)

    def _set_up(self, name):
        host = self.hosts[name]
        host.run(
            "sh",
            "-ec",
            f"hostname {name}\n"
            'for file in hosts nsswitch.conf; do mount -n --bind "$0/$file" /etc/$file; done',
            self.folder,
        )
        host.ip(
            "link set lo up",
            "link add own0 up type veth peer name own1",
            "link set own1 up",
            *([f"address add {OUTSIDE}/24 dev own0"] if name == "login" else []),
            f"address add {PRIVATE}/24 dev own0",
        )
        # From the machine's process namespace, where both hosts' first processes have these ids.
        cable = f"link add {name} type veth peer name eth0 netns {host.pid}"
        subprocess.run(["nsenter", f"-t{self._switch.pid}", "-n", "ip", *cable.split()], check=True)
        self._switch.ip(f"link set {name} up master switch")
        host.ip(
            f"link set eth0 address {_hardware_address(name)} up",
            f"address add {ADDRESSES[name]}/24 dev eth0",
            # Without failing ARP requests, nothing but silence tells of a lost host.
            *(
                f"neighbour add {ADDRESSES[other]} lladdr {_hardware_address(other)} dev eth0"
                for other in ADDRESSES
                if other != name
            ),
        )

    def start_slurm(self, *lines):
        head = self.hosts["head"]
        sizes = "CPUs=1 RealMemory=4000"
        site = [
            f"SlurmctldHost=head({ADDRESSES['head']})",
            *(f"NodeName={name} NodeAddr={ip} {sizes}" for name, ip in ADDRESSES.items()),
            f"PartitionName=work Nodes={','.join(NODES)} Default=YES",
            "PartitionName=drivers Nodes=login,head",
            "MessageTimeout=30",
        ]
        head.start(*configure_slurm(self.folder, "\n".join([*site, *lines])))
        self._monkeypatch.setenv("SLURM_CONF", str(self.folder / "slurm.conf"))
        wait_until((self.folder / "munge").exists)
        head.start("slurmctld", "-D")
        wait_until(lambda: "slurmctld" in [program for *_, program in head.sockets()])
        for host in self.hosts.values():
            host.start("slurmd", "-D")
        wait_until(lambda: set(self.run("sinfo", "--noheader", "--format=%T").split()) == {"idle"})

    def start_s3(self):
        head = self.hosts["head"]
        head.start(*use_moto(self._monkeypatch, ADDRESSES["head"], 9000))
        wait_until(lambda: 9000 in [port for _, port, _ in head.sockets()])

    def run(self, *command):
        return self.hosts["head"].run(*command)

    def warm_caches(self, *names):
        """Give these hosts a copy of this machine's compiled kernels, to save compiling them."""
        cache = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
        kernels = Path(cache or Path.home() / ".cache", "distlbp")
        for name in names:
            # Unchecked: other tests' unfinished files may vanish from it meanwhile.
            subprocess.run(["cp", "-r", kernels, self.hosts[name].path(CACHE)], capture_output=True)

    def cluster_file(self, folder, lines='walltime = "00:20:00"'):
        """Write a cluster file that says nothing of the network."""
        path = Path(folder, "cluster.toml")
        path.write_text(
            f'[slurm]\njobs = {len(NODES)}\ncores = 1\nmemory = "2GB"\n'
            f"shared_temp_directory = '{folder}/shared'\nlog_directory = '{folder}/logs'\n{lines}\n"
        )
        return path

    def cut_off(self, name):
        """Drop the host's packets in both directions. It still has the shared folders."""
        self._switch.ip(f"link set {name} nomaster")

    def reconnect(self, name):
        self._switch.ip(f"link set {name} master {self._bridges[name]}")

    def lose(self, name):
        """End a host without a word to the others."""
        self.cut_off(name)
        self.hosts[name].power_off()

    def delay(self, milliseconds):
        """Hold up each packet on each host's link. Not every kernel has netem, so VDE does it."""
        if not all(map(shutil.which, ("vde_switch", "wirefilter"))):
            pytest.skip("needs vde-switch and vde-wirefilter, which .ci/install-servers installs")
        for name in ADDRESSES:
            near, far, hub = f"{name}-near", f"{name}-far", f"{TEMPORARY}/{name}"
            self._bridges[name] = bridge = f"{name}-bridge"
            self._switch.ip(
                f"link add {bridge} up type bridge",
                *(f"tuntap add {tap} mode tap" for tap in (near, far)),
                f"link set {near} up master {bridge}",
                f"link set {far} up master switch",
            )
            self._switch.start("vde_switch", "--hub", "--tap", near, "--sock", hub)
            wait_until(self._switch.path(f"{hub}/ctl").exists)
            self._switch.start("wirefilter", "-v", f"{hub}:tap://{far}", "-d", milliseconds)
            self.reconnect(name)


def _hardware_address(name):
    return f"02:00:00:00:00:{ADDRESSES[name].rpartition('.')[2]:0>2}"


@pytest.fixture
def site(monkeypatch):
    find_slurm(monkeypatch)
    if sys.platform != "linux" or not all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))):
        pytest.skip("needs Linux, with util-linux and iproute2")
    probe = [*_UNSHARE, "ip", "link", "add", "probe", "type", "bridge"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces and bridges, as root has")
    with ExitStack() as stack:
        # Not tmp_path, which can be too long for the name of a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="site-")))
        yield Site(stack, folder, monkeypatch)
