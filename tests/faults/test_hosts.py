"""Whole jobs across the hosts of tests/hosts.py, each equal to a local run bit for bit."""

import json
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from faults.jobs import (
    MIDWAY,
    PATIENCE,
    STORES,
    VIEWS,
    Job,
    arguments,
    assert_same_outcome,
    first_counts,
    litter,
)
from hosts import ADDRESSES, CACHE, NODES, TEMPORARY
from servers import needs_jobqueue, wait_until

import distlbp

pytestmark = [pytest.mark.slow, needs_jobqueue]

ON_HOSTS = Path(__file__).with_name("on_hosts.py")


def call(host, function, *words):
    return host.run(sys.executable, ON_HOSTS, function, *words)


def run_from_login(site, job, *lines):
    return job.run("--cluster", site.cluster_file(job.folder, *lines), host=site.hosts["login"])


def checked_workers(job, node):
    return job.readers(".check-*", node)


def shard_holders(job):
    return [node for node in NODES if job.readers(VIEWS, node)]


def assert_tidy(site, job):
    assert not litter(job.out)
    assert not list((job.folder / "shared").iterdir())
    assert not site.jobs("PENDING,RUNNING")


def assert_only_tls_is_reachable(site, job):
    """From the head node, try each socket that the run has opened on any other host."""
    opened = [
        (name, protocol, port)
        for name in ("login", *NODES)
        for protocol, port, program in site.hosts[name].sockets()
        if not program.startswith("slurm")
    ]
    assert {protocol for _, protocol, _ in opened} == {"tcp"}
    hosts = {f"{ADDRESSES[name]}:{port}": name for name, _, port in opened}
    (credentials,) = (job.folder / "shared").iterdir()
    answers = json.loads(call(site.hosts["head"], "knock", credentials, *hosts))
    reached = {address: each for address, each in answers.items() if each != ["closed"] * 3}
    assert set(map(tuple, reached.values())) == {("refused", "refused", "served")}
    # The scheduler, and on each node a worker and its nanny. Each also has a page on loopback.
    assert sorted(map(hosts.get, reached)) == sorted(["login", *NODES, *NODES])
    assert {hosts[address] for address in answers.keys() - reached} == {"login", *NODES}


def test_a_job_in_a_shared_folder_opens_only_tls_ports(site, job, reference):
    cold, *warm = NODES
    site.warm_caches("login", *warm)
    site.start_slurm()
    ingesting, driver = job.trap(*MIDWAY["ingest"]), run_from_login(site, job)
    assert ingesting.caught_on(driver)[0] in NODES
    wait_until(lambda: all(checked_workers(job, node) for node in NODES), PATIENCE)
    assert_only_tls_is_reachable(site, job)
    for node in NODES:
        assert len(list(site.hosts[node].path(TEMPORARY).glob("dask-*/worker-*/"))) == 1
    ingesting.release()

    assert "RuntimeWarning" not in driver.expect(0)
    assert len(shard_holders(job)) > 1
    assert cold not in shard_holders(job) or list(site.hosts[cold].path(CACHE).glob("distlbp/*"))
    assert_same_outcome(job.out, reference)
    assert_tidy(site, job)


def test_a_job_on_s3_needs_no_shared_output_folder(site, job, reference):
    site.warm_caches("login", *NODES)
    site.start_s3()
    site.start_slurm()
    login, file = site.hosts["login"], site.cluster_file(job.folder)
    call(login, "upload", job.source.parent, "s3://faces")
    command = arguments(f"s3://faces/{job.source.name}", "s3://faces/out", "--cluster", file)
    job.start("distlbp", *command, host=login).expect(0)
    call(login, "download", "s3://faces/out", job.out)
    assert_same_outcome(job.out, reference)
    assert_tidy(site, job)


@pytest.mark.parametrize("patience", ["11s", pytest.param(None, marks=pytest.mark.extended)])
def test_nodes_that_are_cut_off_write_nothing_when_they_come_back(site, job, reference, patience):
    def writes(node, pid):
        return [path for by, action, path in job.journal(node) if (by, action) == (pid, "write")]

    def has_given_up(node):
        logs = (log.read_text() for log in job.folder.glob("logs/*/*.log"))
        return any(f"Stopping worker at tls://{ADDRESSES[node]}:" in log for log in logs)

    if patience:  # The least that Dask takes. Its default is 30 seconds.
        job.environment["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = patience
    site.warm_caches("login", *NODES)
    site.start_slurm()
    ingesting, boosting = job.trap(*MIDWAY["ingest"]), job.trap(*MIDWAY["train"])
    encoding = job.trap("begin", f"{STORES['features']}/*/c/*")
    publishing = job.trap("write", f"{STORES['features']}/record/contents")
    driver = run_from_login(site, job)
    ingesting.caught_on(driver)
    wait_until(lambda: all(checked_workers(job, node) for node in NODES), PATIENCE)
    ingesting.release()

    # One node goes with its shards, and boosting ends without it.
    boosting.caught_on(driver)
    first = shard_holders(job)[0]
    stale = {first: min(checked_workers(job, first))}
    site.cut_off(first)
    before = {first: writes(first, stale[first])}
    boosting.release()

    # Another goes as its worker is about to write a chunk, which a third then writes.
    second, stale[second] = encoding.caught_on(driver)
    site.cut_off(second)
    before[second] = writes(second, stale[second])
    site.reconnect(first)
    publishing.caught_on(driver)
    wait_until(lambda: has_given_up(second))
    site.reconnect(second)
    encoding.release()

    # The run still holds its claim on the store, so that alone would not stop them.
    for node, pid in stale.items():
        wait_until(lambda n=node, p=pid: not site.hosts[n].path(f"/proc/{p}").exists(), PATIENCE)
        assert writes(node, pid) == before[node]
    wait_until(lambda: len(checked_workers(job, first)) > 1, PATIENCE)
    publishing.release()
    driver.expect(0)
    assert_same_outcome(job.out, reference)
    assert_tidy(site, job)


@pytest.mark.extended
def test_a_delay_on_every_link_costs_only_time(site, source, reference, tmp_path, capsys):
    site.warm_caches("login", *NODES)
    site.start_slurm()
    for delay in 0, 10:
        if delay:
            site.delay(delay)
        # There and back, a packet crosses the links of both hosts.
        round_trip = 1000 * float(call(site.hosts["login"], "time_connections", ADDRESSES["node1"]))
        assert round_trip >= 0.9 * 4 * delay
        (tmp_path / str(delay)).mkdir()
        with closing(Job(source, tmp_path / str(delay))) as job:
            start = time.monotonic()
            run_from_login(site, job).expect(0)
            seconds = time.monotonic() - start
        assert_same_outcome(job.out, reference)
        assert_tidy(site, job)
        wait_until(lambda: not site.jobs(), PATIENCE)
        with capsys.disabled():
            print(f"\n{delay} ms a link: round trip {round_trip:.1f} ms, job {seconds:.1f} s")


@pytest.mark.extended
def test_jobs_that_reach_their_walltime_are_replaced(site, job, reference):
    def timed_out():
        return set(site.jobs("TIMEOUT"))

    site.warm_caches("login", *NODES)
    site.start_slurm()
    boosting, matching = job.trap(*MIDWAY["train"]), job.trap(*MIDWAY["match"])
    driver = run_from_login(site, job, 'walltime = "00:01:00"')

    # Every job ends between two screens, and then one ends in the middle of a write.
    boosting.caught_on(driver)
    holding_shards = set(site.jobs())
    wait_until(lambda: holding_shards <= timed_out(), PATIENCE)
    boosting.release()
    node, _ = matching.caught_on(driver)
    (writing,) = site.run("squeue", "--noheader", "--format=%i", f"--nodelist={node}").split()
    wait_until(lambda: writing in timed_out(), PATIENCE)

    assert "has lost its workers" in driver.expect(0)
    assert_same_outcome(job.out, reference)
    assert_tidy(site, job)


@pytest.mark.extended
def test_a_submitted_job_goes_on_elsewhere_when_the_drivers_node_is_lost(site, job, reference):
    site.warm_caches(*ADDRESSES)
    site.start_slurm("SlurmdTimeout=45")
    table = f"[driver]\nqueue = 'drivers'\nmemory = '2GB'\nlog_directory = '{job.folder}'"
    file = site.cluster_file(job.folder, f'walltime = "00:20:00"\n{table}')
    boosting = job.trap(*MIDWAY["train"])
    site.run("scontrol", "update", "NodeName=head", "State=DRAIN", "Reason=spare")
    command = "distlbp", "submit", "--cluster", file, "--", *arguments(job.source, job.out)
    number = job.start(*command, host=site.hosts["head"]).expect(0).split()[-1]

    assert boosting.caught_on()[0] == "login"
    site.lose("login")
    # SLURM notices by itself, and so do the workers, whose jobs end.
    wait_until(lambda: site.jobs() == site.jobs("PENDING") == [number], PATIENCE)
    job.assert_inside("train")
    site.run("scontrol", "update", "NodeName=head", "State=RESUME")
    site.restart_soon(number)
    wait_until(lambda: not site.jobs(), 2 * PATIENCE)

    log = (job.folder / f"distlbp-{number}.log").read_text()
    assert "JobState=COMPLETED" in site.run("scontrol", "show", "job", number), log
    assert "Traceback" not in log
    resumed = first_counts(log.partition("/status on head")[2])
    assert "ingest" not in resumed
    assert 0 < resumed["train"][0] < resumed["train"][1]
    assert_same_outcome(job.out, reference)
    assert_tidy(site, job)


@pytest.mark.extended
def test_a_gallery_is_searched_while_its_nodes_die(site, job, rng):
    def imported(name, vectors, subjects):
        stem = job.folder / name
        paths = [f"{name}/{number}" for number in range(len(vectors))]
        pd.DataFrame({"path": paths, "subject": subjects}).to_csv(f"{stem}.csv", index=False)
        np.save(f"{stem}.npy", vectors)
        distlbp.import_embeddings(f"{stem}.npy", f"{stem}.csv", f"{stem}.zarr", name="net")
        return f"{stem}.zarr"

    vectors = rng.normal(size=(2**17, 16)).astype("float32")
    entries = imported("entries", vectors, [f"person-{n // 2}" for n in range(len(vectors))])
    probes = imported("probes", vectors[::512] + 0.1, "")
    with distlbp.Gallery(job.out / "gallery.zarr") as gallery:
        gallery.enroll(entries)
        assert gallery.info()["shards"] >= len(NODES)
        expected = json.dumps([probe.hits for probe in gallery.search(probes).probes])

    site.warm_caches("login", *NODES)
    site.start_slurm()
    chunks = "gallery.zarr/shards/*/feature/c/*"
    shutil.copy(ON_HOSTS, job.folder)
    job.environment["PYTHONPATH"] += f":{job.folder}"
    places = site.cluster_file(job.folder), gallery.location, probes, job.folder
    first, second = job.folder / "first", job.folder / "second"
    driver = job.start("on_hosts", "search_twice", *places, host=site.hosts["login"])
    wait_until(lambda: first.exists() or driver.process.poll() is not None, PATIENCE)
    assert first.exists(), driver.log
    assert first.read_text() == expected
    assert all(job.readers(chunks, node) for node in NODES)

    # One dies as the search begins, and the next as it loads the first one's shards.
    reloading = job.trap("read", chunks)
    site.lose(NODES[0])
    first.unlink()
    node, _ = reloading.caught_on(driver)
    assert node in NODES
    site.lose(node)
    driver.expect(0)
    assert second.read_text() == expected
