"""The deployment files, as their own tools read them, and the containers that they describe."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
_DOCKERFILES = {
    "nimble-paddler": DEPLOY / "paddler" / "Dockerfile",
    "nimble-worker": ROOT / "Dockerfile",
    "nimble-model-check": ROOT / "Dockerfile",
    "nimble-gateway": ROOT / "Dockerfile",
}


@dataclass
class Container:
    names: list[str]  # by which the others reach it; its own comes first
    command: list[str]
    environment: dict[str, str]
    mounts: list[str]
    checks: list[list[str]]


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name!r} is not on PATH; `make test-deploy` installs it")


def run(program, *arguments, **options):
    done = subprocess.run([tool(program), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(*overrides, **variables):
    """The services, with only these variables: neither the caller's shell nor a .env file counts."""
    files = ["docker-compose.yml", *(f"docker-compose.{name}.yml" for name in overrides)]
    arguments = [*(f"--file={ROOT / name}" for name in files), f"--env-file={os.devnull}", "--profile=*"]
    printed = run("docker-compose", *arguments, "config", "--format=json", env=variables)
    return json.loads(printed)["services"]


def kustomize(folder="."):
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY / "kubernetes" / folder)))


def of_kind(objects, kind):
    return {item["metadata"]["name"]: item for item in objects if item["kind"] == kind}


def alerts():
    groups = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def instructions(image, keyword):
    """The arguments of each such instruction in the Dockerfile of one of our images."""
    path = _DOCKERFILES.get(_repository(image))
    text = path.read_text().replace("\\\n", " ") if path else ""
    return re.findall(rf"^{keyword} +(.*)$", text, re.MULTILINE)


def from_compose(name, service):
    own = {key: value for key, value in service.get("environment", {}).items() if value is not None}
    aliases = (service["networks"].get("default") or {}).get("aliases", [])
    mounts = [volume["target"] for volume in service.get("volumes", [])]
    checks = [_image_check(check) for check in instructions(service["image"], "HEALTHCHECK")]
    if "test" in service.get("healthcheck", {}):
        checks.append(service["healthcheck"]["test"][1:])
    return _container(service["image"], [name, *aliases], service.get("command"), own, mounts, checks)


def from_kubernetes(deployment, services):
    template = deployment["spec"]["template"]
    (spec,) = template["spec"]["containers"]
    labels = template["metadata"]["labels"].items()
    names = [name for name, service in services.items() if service["spec"]["selector"].items() <= labels]
    name = deployment["metadata"]["name"]
    # The only variable without a value is the pod's name.
    own = {variable["name"]: variable.get("value", name) for variable in spec.get("env", [])}
    mounts = [mount["mountPath"] for mount in spec["volumeMounts"] if mount["mountPath"] != "/tmp"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    probes = [probe["httpGet"] for key, probe in spec.items() if key.endswith("Probe")]
    checks = [["curl", "-fsS", f"http://127.0.0.1:{ports[get['port']]}{get['path']}"] for get in probes]
    return _container(spec["image"], [name, *names], spec.get("args"), own, mounts, checks)


def _container(image, names, arguments, environment, mounts, checks):
    def listed(keyword):
        return [word for line in instructions(image, keyword) for word in json.loads(line)]

    entrypoint = listed("ENTRYPOINT") or [_repository(image)]
    built_in = dict(pair.split("=") for line in instructions(image, "ENV") for pair in shlex.split(line))
    command = [*entrypoint, *(arguments or listed("CMD"))]
    return Container(names, command, built_in | environment, mounts, checks)


def _image_check(instruction):
    command = instruction.partition("CMD ")[2]
    return json.loads(command) if command.startswith("[") else ["sh", "-c", command]


def _repository(image):
    return image.rpartition("/")[2].partition(":")[0]
