"""Worker settings: flags first, then NIMBLE_ variables, then a TOML file."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.text_files import read_text

_PREFIX = "NIMBLE_"

GRAPH_TUNINGS = ("fused-projections", "exact-norm")  # built into the graph; the others act at run time
GPU_TUNINGS = (*GRAPH_TUNINGS, "long-branches", "blocks-64", "blocks-256", "cuda-graphs")

Precision = Literal["fp32", "fp16", "int8", "w8a8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=1024)]


class ModelSettings(BaseModel):
    """What `Classifier` takes."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    model: Text | None = None
    revision: Text | None = None
    layout: str | None = None  # checked against the model's family, once that is known
    adapter: Text | None = None
    calibration: Text | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", Precision] = "auto"
    threads: Count | None = None
    lanes: Annotated[int, Field(ge=1, le=16)] = 1
    gpu_tuning: Text | None = None
    cache_dir: Text | None = None
    strict_model: bool = False
    max_job_tokens: Annotated[int, Field(ge=1)] | None = None

    def for_classifier(self) -> dict[str, Any]:
        return self.model_dump(include=set(ModelSettings.model_fields))

    @property
    def tunings(self) -> frozenset[str]:
        return frozenset(self.gpu_tuning.split(",") if self.gpu_tuning else ())

    @field_validator("gpu_tuning")
    @classmethod
    def _known_tunings(cls, names: str | None) -> str | None:
        if names is None:
            return None
        chosen = {name.strip() for name in names.split(",")}
        if unknown := chosen - set(GPU_TUNINGS):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(GPU_TUNINGS)}")
        return ",".join(sorted(chosen))


class Settings(ModelSettings):
    """Every key. A command reads those it needs, so one file can serve them all."""

    version: Literal[1] = 1
    task: Text | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    management_addr: Text | None = None
    tls_ca_file: Text | None = None
    tls_cert_file: Text | None = None
    tls_key_file: Text | None = None
    bearer_token_file: Text | None = None
    allow_model: list[Text] = []
    drain_grace_seconds: Annotated[float, Field(ge=0)] = 25.0
    metrics_addr: Text | None = None
    watch_questions: list[Text] = []
    slots: Count | None = None
    name: Text | None = None
    job_deadline_seconds: Annotated[float, Field(gt=0)] = 300.0
    questions: Text | None = None
    addr: Text = "127.0.0.1:8070"
    api_key: Text | None = Field(default=None, repr=False)
    api_key_file: Text | None = None
    allow_unauthenticated: bool = False
    cors_origins: Text | None = None
    max_queue: Annotated[int, Field(ge=0, le=65536)] = 128
    balancer: list[Text] = []
    max_in_flight: Count = 64
    outage_seconds: Annotated[float, Field(ge=0)] = 15.0

    @field_validator("balancer", "allow_model", "watch_questions", mode="before")
    @classmethod
    def _listed(cls, given: object) -> object:
        """A variable holds several values with commas between."""
        return [value.strip() for value in given.split(",")] if isinstance(given, str) else given


def load_settings(
    flags: Mapping[str, object], config: Path | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """`flags` holds None or [] for those not given. Each source is checked whole, even where overridden."""
    if config is None and environ.get(f"{_PREFIX}CONFIG"):
        config = Path(environ[f"{_PREFIX}CONFIG"])
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    return Settings(
        **_from_file(config)
        | _from_environment(environ)
        | _checked(given, {key: f"--{key.replace('_', '-')}" for key in given})
    )


def model_settings(**values: object) -> ModelSettings:
    """A Python caller's arguments, which may be paths."""
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in values.items()
    }
    return ModelSettings(**_checked(plain, {}))


def _from_file(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from error
    return _checked(values, {key: f"{path}: {key}" for key in values})


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    known = [*Settings.model_fields.keys() - {"version"}, "config"]
    values = {}
    for variable, value in environ.items():
        # An empty variable counts as unset, but a key that failed to arrive must not open the server.
        if not variable.startswith(_PREFIX) or not (value or variable == f"{_PREFIX}API_KEY"):
            continue
        key = variable.removeprefix(_PREFIX).lower()
        if key in known:
            values[key] = value
        elif close := _closest(key, known, cutoff=0.75):
            raise SettingsError(f"{variable}: unknown setting; did you mean {_PREFIX}{close.upper()}?")
        else:
            # Kubernetes makes such variables for any service named nimble-something.
            log.warning("ignoring a variable that is not a setting", variable=variable)
    values.pop("config", None)
    return _checked(values, {key: _PREFIX + key.upper() for key in values}, strict=False)


def _checked(
    values: Mapping[str, object], names: Mapping[str, str], *, strict: bool = True
) -> dict[str, Any]:
    """Refuses the first fault, under the name by which the user gave that key."""
    try:
        return Settings.model_validate(dict(values), strict=strict).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
    key, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        close = _closest(key, Settings.model_fields)
        reason = "unknown setting; " + (f"did you mean {close}?" if close else "see docs/settings.md")
    raise SettingsError(f"{names.get(key, key)}: {reason}")


def _closest(key: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(key.lower(), list(known), n=1, cutoff=cutoff)), None)
