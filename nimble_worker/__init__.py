"""Typed decisions with calibrated probabilities, from one forward pass on ONNX Runtime."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nimble_worker.core.errors import (
        DeadlineError,
        DeviceError,
        FingerprintMismatchError,
        InvalidJobError,
        ModelError,
        NimbleError,
        QuarantinedError,
        ScoringError,
        SettingsError,
        UnavailableError,
    )
    from nimble_worker.core.result import ChoiceAnswer, Fingerprint, NoulAnswer, Result, ScoreAnswer
    from nimble_worker.fleet.clients import AsyncFleetClassifier, FleetClassifier
    from nimble_worker.http_client import HttpClassifier
    from nimble_worker.worker.classifier import Classifier

__all__ = [
    "AsyncFleetClassifier",
    "ChoiceAnswer",
    "Classifier",
    "DeadlineError",
    "DeviceError",
    "Fingerprint",
    "FingerprintMismatchError",
    "FleetClassifier",
    "HttpClassifier",
    "InvalidJobError",
    "ModelError",
    "NimbleError",
    "NoulAnswer",
    "QuarantinedError",
    "Result",
    "ScoreAnswer",
    "ScoringError",
    "SettingsError",
    "UnavailableError",
]

# ONNX Runtime's wheels report usage to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if not TYPE_CHECKING:
    # Resolved on first use, so that `--help` and the wire types load no runtime.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "Classifier":
            home = "worker.classifier"
        elif name == "HttpClassifier":
            home = "http_client"
        elif name.endswith("FleetClassifier"):
            home = "fleet.clients"
        else:
            home = "core.errors" if name.endswith("Error") else "core.result"
        return getattr(import_module(f"{__name__}.{home}"), name)
