"""The entry point: the subcommands, and how an error becomes a message and an exit status."""

import sys
from typing import Annotated

import typer

from nimble_worker.cli.agent import agent
from nimble_worker.cli.batch import batch
from nimble_worker.cli.bench import bench
from nimble_worker.cli.calibrate import calibrate
from nimble_worker.cli.classify import classify
from nimble_worker.cli.doctor import doctor
from nimble_worker.cli.evaluate import evaluate
from nimble_worker.cli.exiting import exit_now
from nimble_worker.cli.fleet import fleet
from nimble_worker.cli.help import Command, Group
from nimble_worker.cli.pack import pack
from nimble_worker.cli.prompt import prompt
from nimble_worker.cli.pull import pull
from nimble_worker.cli.serve import serve
from nimble_worker.cli.train import train
from nimble_worker.core.errors import (
    HungError,
    InvalidJobError,
    ModelNotFoundError,
    NimbleError,
    SettingsError,
)

INVALID_INPUT, FAILURE = 2, 1

app = typer.Typer(cls=Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (classify, batch, train, evaluate, calibrate, pack, serve, agent, pull, prompt, bench, doctor):
    app.command("eval" if command is evaluate else None, cls=Command)(command)
app.add_typer(fleet, name="fleet")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("nimble-worker"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typed decisions with calibrated probabilities, from one forward pass on ONNX Runtime."""


def main() -> None:
    try:
        app(prog_name="nimble-worker")
    except (NimbleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if isinstance(error, HungError):
            exit_now(FAILURE)
        is_input = isinstance(error, InvalidJobError | SettingsError | ModelNotFoundError)
        sys.exit(INVALID_INPUT if is_input else FAILURE)
