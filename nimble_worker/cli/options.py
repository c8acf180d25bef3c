"""The flags that several commands share, and the decorator that gives them to a command.

A group of flags is a dataclass whose fields are Typer's parameters. A flag that is named like a
setting defaults to None, so that a variable or the config file can supply it.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from nimble_worker.batch.table import ReadOptions
    from nimble_worker.core.settings import Settings

Command = Callable[..., None]

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Questions = Annotated[
    str | None,
    Option(
        "--questions",
        "-q",
        metavar="SET|FILE",
        help="triage, moderation, sentiment, or a JSON file. Default: the model's own.",
    ),
]
Threshold = Annotated[
    float | None, Option(metavar="0..1", help="Mark answers with a lower confidence for review.")
]


def flag(metavar: str | None, text: str, *names: str, default: object = None, **more: Any) -> Any:
    """A parameter's default, which makes it an option. `more` are `typer.Option`'s arguments."""
    return Option(default, *names, metavar=metavar, help=text, **more)


def switch(name: str, text: str) -> Any:
    return flag(None, text, name, default=False)


def panel(title: str) -> Callable[..., Any]:
    """`flag`, for the options that `--help` lists under `title`."""
    return functools.partial(flag, rich_help_panel=title)


_model, _settings, _proxy = panel("Model"), panel("Settings"), panel("Balancer behind a proxy")
_file, _fleet = panel("Reading the file"), panel("On a fleet")

STRICT_MODEL = flag(None, "Refuse a job that names another model, and do not just warn.", "--strict-model")
JOB_DEADLINE = flag("SECONDS", "How long a job may wait and run. Default: 300.")


@dataclass
class ModelFlags:
    model: str | None = _model(
        "MODEL",
        "A built-in name, a Hugging Face repository, or the folder of a model, a task or a catalogue. "
        "Default: flan-t5-base, except for train.",
    )
    revision: str | None = _model("REVISION", "The repository's branch, tag or commit.")
    layout: str | None = _model("NAME", "The prompt format. Default: the model family's own.")
    adapter: str | None = _model("REPO|DIR", "A PEFT LoRA to merge into the model.")
    calibration: str | None = _model("FILE", "A file from `calibrate`, or Ollaya's calibration.json.")
    device: str | None = _model("auto|cpu|cuda", "Where to run. auto takes a GPU if one can be used.")
    precision: str | None = _model("auto|fp32|fp16|int8|w8a8", "How the weights are held and multiplied.")
    threads: int | None = _model("N", "CPU threads. Default: the cores this process may use.")
    lanes: int | None = _model(
        "N", "Jobs on the device at once, sharing one copy of the weights. Default: 1."
    )
    gpu_tuning: str | None = _model("NAMES", "GPU optimisations to switch on; see docs/gpu.md.")
    cache_dir: str | None = _model("DIR", "Where downloads and built models are kept.")
    max_job_tokens: int | None = _model("N", "The most that one job may compute. Default: 128 full prompts.")


@dataclass
class TaskFlags:
    """For a command that runs one task. In its settings, that task's folder stands for a catalogue."""

    task: str | None = _model(
        "NAME", "Which task of a catalogue, here or on a fleet. Default: the marked one."
    )


@dataclass
class ConfigFlags:
    config: Path | None = _settings(
        "FILE", "A TOML file of settings. Flags and NIMBLE_ variables outrank it."
    )


@dataclass
class LogFlags:
    log_level: str | None = _settings("LEVEL", "debug, info, warning or error.")


@dataclass
class EndpointFlags:
    """How to reach a balancer's management routes. `Endpoint.of(settings)` reads them."""

    management_addr: str | None = flag(
        "HOST:PORT|URL", "The balancer's management address, or its proxy's wss:// URL."
    )
    tls_ca_file: str | None = _proxy("FILE", "The authorities to trust, in PEM. Default: the system's.")
    tls_cert_file: str | None = _proxy("FILE", "A client certificate, in PEM.")
    tls_key_file: str | None = _proxy("FILE", "Its key, if the certificate's file does not hold it.")
    bearer_token_file: str | None = _proxy("FILE", "A token to send as Authorization: Bearer.")


@dataclass
class JobFlags:
    """One job. `question_set` is not the setting `questions`, which would clash with `--job`."""

    text: str | None = Argument(None, help="The text to classify, or - for standard input.")
    question_set: Questions = None
    image_files: list[str] | None = flag(
        "FILE", "An image to read with the text, or alone. Repeatable.", "--image"
    )
    job_file: str | None = flag("FILE", "A whole job as JSON, or - for standard input.", "--job")


@dataclass
class FileFlags:
    """How to read a file of rows."""

    text_columns: list[str] | None = _file(
        "NAME", "The column to classify. Repeat it for several. Default: text.", "--text-column"
    )
    image_columns: list[str] | None = _file(
        "NAME", "A column of image paths, relative to the input. Repeatable.", "--image-column"
    )
    format: str | None = _file("FORMAT", "csv, tsv, xlsx, parquet, json, jsonl or lines. Default: detected.")
    encoding: str | None = _file("NAME", "Such as cp1253. Default: detected.")
    delimiter: str | None = _file("CHAR", "One character, or tab. Default: detected.")
    sheet: str | None = _file("NAME", "Default: the one sheet that has the columns.")
    header_row: int | None = _file("N", "The header's row, or 0 if there is none. Default: detected.", min=0)
    no_quotes: bool = _file(None, "Quotes in CSV or TSV are plain text.", "--no-quotes", default=False)
    records: str | None = _file("PATH", "The JSON array that holds the rows. Default: detected.")
    keep_short_rows: bool | None = _file(
        None, "No short row is a footer, or a part of a row.", "--keep-short-rows"
    )
    no_text: bool | None = _file(None, "Read the images alone, without the column text.", "--no-text")

    def read_options(self) -> "ReadOptions":
        from nimble_worker.batch.table import ReadOptions

        return ReadOptions(**{field.name: getattr(self, field.name) for field in fields(ReadOptions)})


@dataclass
class LabelledFileFlags(FileFlags):
    label_columns: list[str] | None = _file(
        "QUESTION=COLUMN",
        "Where a question's labels are. Repeatable. Default: the column of its name.",
        "--label-column",
    )
    tags_columns: list[str] | None = _file(
        "NAME",
        "A column of tags, separated by ; or , or |. Each tag is a yes or no. Repeatable.",
        "--tags-column",
    )
    questions: Questions = None
    files: list[str] = Argument(
        metavar="FILE",
        help="JSON Lines of jobs with labels, or any file that batch reads, with label columns.",
    )


@dataclass
class TrainingFileFlags(LabelledFileFlags):
    label_columns: list[str] | None = _file(
        "[QUESTION=]COLUMN",
        "A column of labels, which becomes a question. Repeatable. Default: the one that looks like labels.",
        "--label-column",
    )
    questions: str | None = flag(
        "SET|FILE",
        "The questions' types, options and descriptions. Default: from the labels.",
        "--questions",
        "-q",
    )
    files: list[str] = Argument(metavar="FILE", help="Any file that batch reads, with label columns.")


@dataclass
class FleetFlags:
    """How to send a file's rows to a fleet."""

    balancer: list[str] | None = _fleet(
        "HOST:PORT", "Send the rows to this Paddler inference address. Repeatable."
    )
    management_addr: str | None = _fleet("HOST:PORT", "Count the fleet's slots, to take half of them.")
    max_in_flight: int | None = _fleet("N", "The most slots to take. Default: 4, or half of those counted.")
    max_wait: float | None = _fleet("SECONDS", "Stop after an outage this long. Default: wait.", min=0)


def with_settings(*groups: type, model: bool = True) -> Callable[[Command], Command]:
    """Give a command the flags of `groups`, the config file's and, with `model`, the model's and the log's.

    The command gets them merged into `settings`, its first argument, as is any other flag that is
    named like a setting. Annotate `settings` as a string, so that `--help` need not import its module.
    A parameter whose type is a group stands for that group's flags, and gets their values.
    """
    common = (ModelFlags, ConfigFlags, LogFlags) if model else (ConfigFlags,)

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def run(**given: Any) -> None:
            settings = _load_settings(given)
            if TaskFlags in groups:
                settings = with_its_task(settings)
            command(settings, **{parameter.name: _value(parameter, given) for parameter in own})

        flags = [*_flags_of(*groups), *(each for parameter in own for each in _expand(parameter))]
        flags = [each.replace(kind=each.KEYWORD_ONLY) for each in (*flags, *_flags_of(*common))]
        del run.__wrapped__
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in flags}
        return run

    return decorate


def with_its_task(settings: "Settings") -> "Settings":
    if settings.balancer or not (settings.model or settings.task):
        return settings
    from nimble_worker.store.catalogues import check_task, with_one_task

    check_task(settings := with_one_task(settings))
    return settings


def _flags_of(*groups: Any) -> list[inspect.Parameter]:
    return [each for group in groups for each in inspect.signature(group).parameters.values()]


def _expand(parameter: inspect.Parameter) -> list[inspect.Parameter]:
    return _flags_of(parameter.annotation) if is_dataclass(parameter.annotation) else [parameter]


def _value(parameter: inspect.Parameter, given: dict[str, Any]) -> Any:
    group = parameter.annotation
    if isinstance(group, type) and is_dataclass(group):
        return group(**{field.name: given[field.name] for field in fields(group)})
    return given[parameter.name]


def _load_settings(given: dict[str, Any]) -> "Settings":
    from nimble_worker.cli.logs import configure_logging
    from nimble_worker.core.settings import Settings, load_settings

    configure_logging("info")  # loading can warn
    flags = {name: value for name, value in given.items() if name in Settings.model_fields}
    settings = load_settings(flags, given["config"])
    configure_logging(settings.log_level)
    return settings
