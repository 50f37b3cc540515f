"""The files in deploy/, checked as far as can be without a container engine."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from servers import free_port, running

from distlbp.cluster import check_workers, connect
from distlbp.cluster.cluster_file import read_cluster_file
from distlbp.runtime.tasks import map_tasks

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
CRDS = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds"


def load(path):
    return yaml.load(Path(path).read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def test_the_slurm_examples_are_valid():
    examples = {path.stem: read_cluster_file(path) for path in DEPLOY.glob("slurm/*")}
    jobs = {name: (each.minimum_jobs, each.maximum_jobs) for name, each in examples.items()}
    assert jobs == {"fixed": (4, 4), "adaptive": (1, 20), "one-node": (0, 0)}


def strict(schema):
    """Refuse unknown keys, as Kubernetes does and JSON Schema by default does not."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {key: strict(each) for key, each in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = strict(schema["items"])
    return schema


def test_the_kubernetes_job_fits_the_operators_schema():
    jsonschema = pytest.importorskip("jsonschema")
    try:
        crd = load(
            importlib.metadata.distribution("dask-kubernetes").locate_file(CRDS) / "daskjob.yaml"
        )
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the schemas: pip install --no-deps dask-kubernetes")
    (version,) = crd["spec"]["versions"]
    job = load(DEPLOY / "kubernetes/job.yaml")
    assert job["apiVersion"] == f"{crd['spec']['group']}/{version['name']}"
    assert job["kind"] == crd["spec"]["names"]["kind"]
    schema = strict(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    validator = jsonschema.Draft4Validator(schema)
    validator.validate(job["spec"])
    for right, wrong in ("replicas", "replica"), ("mountPath", "mountpath"), ('"1"', "1"):
        assert not validator.is_valid(json.loads(json.dumps(job["spec"]).replace(right, wrong)))
    claim = job["spec"]["job"]["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == load(DEPLOY / "kubernetes/volume.yaml")["metadata"]["name"]


def test_a_failed_driver_fails_its_pod_so_that_the_operator_removes_the_workers():
    assert load(DEPLOY / "kubernetes/job.yaml")["spec"]["job"]["spec"]["restartPolicy"] == "Never"


def test_the_compose_file_is_valid_and_publishes_on_loopback_only(tmp_path):
    for client in ["docker", "compose"], ["docker-compose"]:
        if shutil.which(client[0]) and not subprocess.run([*client, "version"]).returncode:
            break
    else:
        pytest.skip("needs the Docker Compose client")
    command = [*client, "-f", DEPLOY / "docker/compose.yaml", "--profile=driver", "config"]
    environment = os.environ | {"DATA": str(tmp_path), "OWNER": "1000:1000"}
    services = yaml.safe_load(subprocess.check_output(command, env=environment))["services"]
    assert set(services) == {"scheduler", "worker", "driver"}
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    build = services["driver"]["build"]
    assert Path(build["context"], build["dockerfile"]).is_file()


def container_commands(platform):
    if platform == "compose":
        services = load(DEPLOY / "docker/compose.yaml")["services"]
        return [services[role]["command"] for role in ("scheduler", "worker")]
    cluster = load(DEPLOY / "kubernetes/job.yaml")["spec"]["cluster"]["spec"]
    return [cluster[role]["spec"]["containers"][0]["args"] for role in ("scheduler", "worker")]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_the_containers_commands_form_a_tls_cluster(tmp_path, platform):
    subprocess.run([DEPLOY / "make-credentials"], cwd=tmp_path, check=True)
    assert (tmp_path / "tls.pem").stat().st_mode & 0o077 == 0
    settings = tmp_path / "dask.yaml"
    text = (DEPLOY / "docker/dask.yaml").read_text()
    settings.write_text(text.replace("/run/secrets/dask", str(tmp_path)))
    port = free_port()
    address = f"tls://127.0.0.1:{port}"
    scheduler, worker = container_commands(platform)
    worker = [address if word.startswith("tls://") else word for word in worker]
    with ExitStack() as stack:
        for command in [*scheduler, f"--port={port}"], worker:
            command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
            environment = os.environ | {"DASK_CONFIG": str(settings)}
            stack.enter_context(running(sys.executable, "-m", *command, env=environment))
        pem = tmp_path / "tls.pem"
        client = stack.enter_context(connect(scheduler=address, tls_ca_file=pem, tls_cert=pem))
        check_workers(client, [], [])
        assert map_tasks("negate", abs, [-1]) == [1]
