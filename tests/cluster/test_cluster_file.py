import itertools
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from servers import needs_jobqueue

from distlbp.cluster import connect, submit
from distlbp.cluster.cluster_file import read_cluster_file
from distlbp.cluster.job_scripts import JOB_ENDED, make_worker_job
from distlbp.cluster.queue import look_up_own_jobs
from distlbp.errors import DistlbpError

JOB = 'cores = 4\nmemory = "8GB"\n'


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="cluster.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return read_cluster_file(tmp_path / name)

    return read_text


def test_toml_and_dask_style_yaml_mean_the_same(read):
    toml = read(
        f"\ufeff[SLURM]\r\n{JOB}walltime = 12:00:00\naccount = 123\nmaximum_jobs = 9\n"
        'job_script_prologue = "module load python"\n'
    )
    yaml = read(
        "jobqueue:\n  slurm:\n    cores: 4\n    memory: 8GB\n    walltime: 12:00:00\n"
        "    account: 123\n    maximum-jobs: 9\n    queue: null\n    extra: null\n"
        "    job-script-prologue:\n      - module load python\n",
        "jobqueue.YAML",
    )
    assert toml.options == yaml.options
    assert (yaml.options["walltime"], yaml.options["processes"]) == ("12:00:00", 4)
    assert (yaml.system, yaml.minimum_jobs, yaml.maximum_jobs) == ("slurm", 1, 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs one table out of slurm, pbs, sge, lsf, but has none"),
        ("[slurm", "line 1|end of document"),
        (f"[slrum]\n{JOB}", "The nearest is slurm"),
        (f"[slurm]\n{JOB}[pbs]\n{JOB}", "has slurm and pbs"),
        (f"[slurm]\n{JOB}waltime = 5", "unknown key 'waltime'. The nearest is walltime"),
        (f"[slurm]\n{JOB}partition = 'a'", "Known: .* queue"),
        (f"[slurm]\n{JOB}[driver]\ncore = 1", "driver has the unknown key 'core'"),
        (f"[slurm]\n{JOB}scheduler_options.hots = 'a'", "The nearest is host"),
        (f"[slurm]\n{JOB}Cores = 2", "cores twice"),
        ("[slurm]\ncores = 1", "slurm.memory is missing"),
        ("[slurm]\ncores = 1\nmemory = 16", "with its unit"),
        ("[slurm]\ncores = 32\nmemory = '4GB'", "for the whole job"),
        (f"[slurm]\n{JOB}processes = 3", "do not divide"),
        (f"[slurm]\n{JOB}jobs = 'x'", "slurm.jobs must be a valid integer; got 'x'.$"),
        ("slurm = 1", "slurm must be a table of keys and values; got 1.$"),
        (f"[slurm]\n{JOB}jobs = 0", "slurm.jobs must be greater than 0; got 0"),
        (f"[slurm]\n{JOB}jobs = 2\nmaximum_jobs = 3", "either jobs"),
        (f"[slurm]\n{JOB}minimum_jobs = 3", "either jobs"),
        (f"[slurm]\n{JOB}queue = 'a --exclusive'", "one word"),
        (f'[slurm]\n{JOB}job_extra_directives = ["-x\\ndate"]', "one line"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(DistlbpError, match=f"cluster.toml: .*({message})"):
        read(text)


@needs_jobqueue
def test_a_missing_file_or_queue_system_is_named(read, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DistlbpError, match="Cannot read the cluster file"):
        read_cluster_file(tmp_path / "none.toml")
    pbs = read(f"[pbs]\n{JOB}").location
    with pytest.raises(DistlbpError, match="no qsub command"), connect(cluster_file=pbs):
        pass
    with pytest.raises(DistlbpError, match="Only SLURM"):
        submit(["demo"], pbs)
    with pytest.raises(DistlbpError, match="no sbatch command"):
        submit(["demo"], read(f"[driver]\n{JOB}").location)


@pytest.mark.parametrize(
    ("system", "extra", "header"),
    [
        ("slurm", "", ["#SBATCH -p long", "#SBATCH --cpus-per-task=4", "#SBATCH --mem=8G"]),
        ("pbs", "", ["#PBS -q long", "#PBS -l select=1:ncpus=4:mem=7630MB"]),
        ("sge", "resource_spec = 'h_vmem=8G'", ["#$ -q long", "#$ -l h_vmem=8G"]),
        ("lsf", "lsf_units = 'mb'", ["#BSUB -q long", "#BSUB -n 4", "#BSUB -M 8000"]),
    ],
)
@needs_jobqueue
def test_job_scripts_ask_for_the_resources_and_keep_text_as_text(
    read, tmp_path, system, extra, header
):
    folder = tmp_path / "a b; $(touch c) `touch d` 100%"
    folder.mkdir()
    python = folder / "python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$DASK_CONFIG" "$@"')
    python.chmod(0o700)
    cluster = read(
        f"[{system}]\n{JOB}queue = 'long'\npython = '{python}'\n{extra}\n"
        'local_directory = "$SCRATCH/it\'s $(touch e)"\n'
        "worker_extra_args = ['--lifetime 55m']\njob_script_prologue = ['SCRATCH=\"/x y\"']"
    )
    log = folder / "job1.log"
    script = make_worker_job(
        cluster, "job1", ["tls://127.0.0.1:1"], folder / "s.yaml", log
    ).job_script()
    assert set(header) <= set(script.splitlines())

    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    settings, *arguments, last = log.read_text().splitlines()
    following = dict(itertools.pairwise(arguments))
    assert (Path(settings), last) == (folder / "s.yaml", f"{JOB_ENDED} 0")
    assert following["--local-directory"] == "/x y/it's $(touch e)"
    assert following["distributed.cli.dask_worker"] == "tls://127.0.0.1:1"
    assert following["--dashboard-address"] == "127.0.0.1:0"
    assert [following[key] for key in ("--nworkers", "--nthreads", "--lifetime")] == [
        "4",
        "1",
        "55m",
    ]
    assert log.stat().st_mode & 0o077 == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [folder.name, "cluster.toml"]


@pytest.mark.parametrize(
    ("system", "command", "answer", "ended"),
    [
        ("slurm", "squeue", "echo 12; echo 130", ["13"]),
        ("slurm", "squeue", "echo Unable to contact slurm controller >&2; exit 1", []),
        ("pbs", "qstat", "echo Job ID Username; echo 12.head ann batch 13 Q", ["13"]),
        ("sge", "qstat", "echo '  12 0.5 w ann qw 1'; echo '  13 0.5 w ann Eqw 1'", ["13"]),
        ("lsf", "bjobs", "echo No unfinished job found >&2; exit 255", ["12", "13"]),
        ("lsf", "missing", "", []),
    ],
)
def test_the_queue_says_which_jobs_ended(tmp_path, monkeypatch, system, command, answer, ended):
    (tmp_path / command).write_text(f"#!/bin/sh\n{answer}")
    (tmp_path / command).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    headers = {"12": "", "13": "", "14": "#SBATCH -M other"}
    jobs = [SimpleNamespace(job_id=number, job_header=text) for number, text in headers.items()]
    answers = look_up_own_jobs(system, jobs)
    assert [number for number, job in answers.items() if job.state == "ended"] == ended
