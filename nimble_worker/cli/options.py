"""The flags that every scoring command shares."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Text = Annotated[str | None, typer.Argument(help="The text to classify, or - for standard input.")]
Questions = Annotated[
    str | None,
    typer.Option(
        "--questions", "-q", metavar="SET|FILE", help="triage, moderation, sentiment, or a JSON file."
    ),
]
JobFile = Annotated[
    str | None, typer.Option("--job", metavar="FILE", help="A whole job as JSON, or - for standard input.")
]
ImageFiles = Annotated[
    list[str] | None,
    typer.Option("--image", metavar="FILE", help="An image to read with the text, or alone. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _flag(kind: type, metavar: str, text: str, panel: str = "Model") -> Any:
    return Annotated[kind | None, typer.Option(help=text, metavar=metavar, rich_help_panel=panel)]


_SHARED = {
    "model": _flag(
        str, "MODEL", "flan-t5-base (the default), nimble, a Hugging Face repository or a folder."
    ),
    "revision": _flag(str, "REVISION", "The repository's branch, tag or commit."),
    "layout": _flag(str, "nimble|labels|chat", "The prompt format. Default: the model family's own."),
    "adapter": _flag(str, "REPO|DIR", "A PEFT LoRA to merge into the model."),
    "calibration": _flag(str, "FILE", "A file from `calibrate`, or Ollaya's calibration.json."),
    "device": _flag(str, "auto|cpu|cuda", "Where to run. auto takes a GPU if one can be used."),
    "precision": _flag(str, "auto|fp32|fp16|int8|w8a8", "How the weights are held and multiplied."),
    "threads": _flag(int, "N", "CPU threads. Default: the cores this process may use."),
    "lanes": _flag(int, "N", "Jobs on the device at once, sharing one copy of the weights. Default: 1."),
    "gpu_tuning": _flag(str, "NAMES", "GPU optimisations to switch on; see docs/gpu.md."),
    "cache_dir": _flag(str, "DIR", "Where downloads and built models are kept."),
    "config": _flag(
        Path, "FILE", "A TOML file of settings. Flags and NIMBLE_ variables outrank it.", "Settings"
    ),
    "log_level": _flag(str, "LEVEL", "debug, info, warning or error.", "Settings"),
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags, and call it with `settings` as its first argument.

    A parameter of its own that is named like a setting (`slots`, say) is merged in as well,
    and must default to None. Annotate `settings` as a string, to keep `--help` free of pydantic.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from nimble_worker.cli.logs import configure_logging
        from nimble_worker.core.settings import Settings, load_settings

        configure_logging("info")
        flags = {key: value for key, value in arguments.items() if key in Settings.model_fields}
        settings = load_settings(flags, arguments["config"])
        configure_logging(settings.log_level)
        command(settings, **{key: value for key, value in arguments.items() if key not in _SHARED})

    own = list(inspect.signature(command).parameters.values())[1:]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _SHARED.items()
    ]
    del run.__wrapped__
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return run
