"""Paddler's desired state, as Pydantic types. Importing them loads no runtime and no socket."""

from nimble_worker.paddler.desired_state import BalancerDesiredState, DesiredState
from nimble_worker.paddler.parameters import (
    InferenceParameters,
    InferenceParametersV4,
    InferenceParametersV31,
)

__all__ = [
    "BalancerDesiredState",
    "DesiredState",
    "InferenceParameters",
    "InferenceParametersV4",
    "InferenceParametersV31",
]
