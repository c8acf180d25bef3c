"""Describes what a program can use of the package. The recorder and the tests share it."""

import inspect
import json
import re
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import nimble_worker
from tests.released.compare import shape_of
from tests.released.internals import Settings, app
from tests.released.rig import FIXTURES, JOB
from tests.rigs.listener import Listener
from tests.support import command

PACKAGES = ("nimble_worker", "nimble_worker.paddler")

_PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
# A flag's type is told by which of these it takes, as the types' names change with Typer's releases.
_SAMPLES = ("word", "-1", "0", "0.5", "1", "1024", "1000000")
_NOT_PROMISED = ("$defs", "$ref", "title", "description", "discriminator")
_PATIENCE = 60
_MODEL = ("--model", FIXTURES / "built" / "t5", "--threads", 1, "--questions", "sentiment")
_CHAT = {"model": "any", "messages": [{"role": "user", "content": "It works."}]}
_REQUESTS = {
    "POST /v1/systemone": JOB,
    "POST /v1/systemone (no questions)": {"state": "It works."},
    "POST /v1/chat/completions": _CHAT,
    "POST /v1/chat/completions (streamed)": _CHAT | {"stream": True},
    **dict.fromkeys(f"GET {path}" for path in ("/", "/v1/models", "/health", "/ready", "/metrics")),
    **dict.fromkeys(f"HEAD {path}" for path in ("/health", "/ready")),
}


def exports(package):
    module = import_module(package)
    return {name: _class(getattr(module, name)) for name in module.__all__}


def _class(exported):
    if not inspect.isclass(exported):
        return {}
    described = {"bases": [base.__name__ for base in exported.__mro__[1:] if _is_public(base)]}
    inherited = {*dir(BaseModel), "__init__"} if issubclass(exported, BaseModel) else set()
    for name in dir(exported):
        if name in _PROTOCOLS or not name.startswith("_"):
            member = inspect.getattr_static(exported, name)
            if name not in inherited and member is not inspect.getattr_static(Exception, name, object):
                described[name] = _member(getattr(exported, name))
    if inherited:
        described["schema"] = _schema(exported)
    return described


def _is_public(base):
    return base in (Exception, ValueError, BaseModel) or any(
        base.__name__ in import_module(package).__all__ for package in PACKAGES
    )


def _member(member):
    if not (inspect.isfunction(member) or inspect.ismethod(member)):
        return {"value": member} if isinstance(member, str | bool) else {}
    described = {"is_async": inspect.iscoroutinefunction(member), "arguments": {}, "required": []}
    for position, argument in enumerate(inspect.signature(member).parameters.values()):
        if argument.name == "self" or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        facts = described["arguments"][argument.name] = {}
        if argument.kind != argument.KEYWORD_ONLY:
            facts["position"] = position
        if argument.kind != argument.POSITIONAL_ONLY:
            facts["by_name"] = True
        if argument.default is argument.empty:
            described["required"].append(argument.name)
        else:
            facts["default"] = repr(argument.default)
    return described


def _schema(model):
    """Without its prose, and with references written out, since inner classes may be renamed."""
    schema = model.model_json_schema()

    def plain(part):
        if isinstance(part, list):
            return [plain(each) for each in part]
        if not isinstance(part, dict):
            return part
        part = schema["$defs"][part["$ref"].rpartition("/")[2]] | part if "$ref" in part else part
        kept = {key: value for key, value in part.items() if key not in _NOT_PROMISED}
        fields = {name: plain(field) for name, field in kept.pop("properties", {}).items()}
        # A model that refuses unknown keys may come to take them.
        if kept.get("additionalProperties") is False:
            del kept["additionalProperties"]
        return {key: plain(value) for key, value in kept.items()} | ({"properties": fields} if fields else {})

    return plain(schema)


def settings():
    return _schema(Settings)


def commands(group=None, name="nimble-worker"):
    group = group or typer.main.get_command(app)
    described = {"required": []}
    arguments = [parameter for parameter in group.params if parameter.param_type_name == "argument"]
    for parameter in group.params:
        is_argument = parameter in arguments
        names = [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts
        described |= dict.fromkeys([*names, *parameter.secondary_opts], _parameter(group, parameter))
        if parameter.required:
            described["required"] += names[:1]
    found = {name: described}
    for word, subcommand in getattr(group, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def _parameter(group, parameter):
    facts = {} if parameter.required else {"default": parameter.default}
    if repeats := parameter.multiple or parameter.nargs == -1:
        facts["repeats"] = True
    if getattr(parameter, "is_flag", False):
        return facts | {"is_switch": True}
    facts["accepts"] = []
    for sample in _SAMPLES:
        with suppress(typer.BadParameter):
            parameter.process_value(group.context_class(group), [sample] if repeats else sample)
            facts["accepts"].append(sample)
    return facts


def server(scratch):
    with _started(scratch, "serve", "--addr", "127.0.0.1:0") as http:
        _wait_for(lambda: http.get("/ready").is_success)
        routes = {request: _reply(http, request, body) for request, body in _REQUESTS.items()}
        paths = http.get("/openapi.json").json()["paths"]
        routes["GET /openapi.json"] = {path: {"accepts": list(methods)} for path, methods in paths.items()}
        return {"routes": routes, "metrics": _metrics(http)}


def agent(scratch):
    with closing(Listener()) as balancer:
        flags = ("--management-addr", balancer.management, "--metrics-addr", "127.0.0.1:0")
        with _started(scratch, "agent", *flags) as http:
            balancer.greet().until_serving()
            _wait_for(lambda: http.get("/ready").is_success)
            routes = {
                request: _reply(http, request) for request in ("GET /metrics", "GET /health", "GET /ready")
            }
            return {"routes": routes, "metrics": _metrics(http)}


@contextmanager
def _started(scratch, *arguments):
    log = scratch / f"{arguments[0]}.log"
    with log.open("w") as errors:
        # From this folder, the child imports the same copy of the package.
        home = Path(nimble_worker.__file__).parents[1]
        process = subprocess.Popen(command(*arguments, *_MODEL), stderr=errors, cwd=home)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+", log.read_text())

    try:
        with httpx.Client(base_url=_wait_for(announced)[0], timeout=_PATIENCE, trust_env=False) as http:
            yield http
    finally:
        process.kill()
        process.wait()


def _wait_for(probe):
    deadline = time.monotonic() + _PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "the process never became ready"
        time.sleep(0.05)
    return found


def _reply(http, request, body=None):
    reply = http.request(*request.split()[:2], json=body)
    described = {"status": reply.status_code, "type": reply.headers["content-type"].partition(";")[0]}
    described["headers"] = {name: True for name in reply.headers if name.startswith("x-")}
    if described["type"] == "application/json" and reply.content:
        described["body"] = shape_of(json.loads(reply.content))
    return described


def _metrics(http):
    """The process_ metrics are left out, as only Linux has them."""
    found = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples if family.name.startswith("nimble_") else ():
            labels = found.setdefault(sample.name, {"type": family.type, "labels": {}})["labels"]
            for label, value in sample.labels.items():
                values = labels.setdefault(label, {"accepts": []})["accepts"]
                # The model's labels name the machine.
                if sample.name != "nimble_model_info" and value not in values:
                    values.append(value)
    return found
