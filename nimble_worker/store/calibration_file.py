"""The file that `calibrate` writes and `--calibration` names, or Ollaya's file of that name."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import InvalidJobError, ModelError, SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.result import Fingerprint
from nimble_worker.core.settings import PRECISIONS, Precision
from nimble_worker.core.strict_json import parse_json
from nimble_worker.core.text_files import read_text
from nimble_worker.store.bundle import bundle_calibration

FORMAT: Final = 1

_Temperature = Annotated[float, Field(ge=1e-3, le=1e3)]
_Offset = Annotated[float, Field(ge=-1e3, le=1e3)]
_TemperatureKey = Annotated[str, Field(pattern=r"^(choice|score|noul)(:(2|3-5|6-10|11\+))?$")]
_SetDigest = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class _Model(_Strict):
    name: str
    weights: str
    tokenizer: str
    layout: str
    precision: str
    device: str
    origin: str | None = None
    head: str | None = Field(None, exclude_if=lambda head: head is None)

    @classmethod
    def of(cls, name: str, fingerprint: Fingerprint, origin: str | None) -> "_Model":
        parts = fingerprint.model_dump(include={"weights", "tokenizer", "precision", "head"})
        # A fit outlives an upgrade of the image libraries, as it does one of the runtime.
        parts["layout"] = fingerprint.layout.partition("+")[0]
        return cls(name=name, device=fingerprint.device.partition(":")[0], origin=origin, **parts)

    @property
    def build(self) -> str:
        return f"{self.precision} on {self.device}"

    @property
    def described(self) -> str:
        return ascii(f"{self.name[:100]} ({self.build[:100]})")


class _Adjustment(_Strict):
    temperature: _Temperature
    offsets: dict[str, _Offset] = {}


class _File(_Strict):
    format: Literal[1]
    model: _Model
    temperatures: dict[_TemperatureKey, _Temperature]
    question_sets: dict[_SetDigest, dict[str, _Adjustment]] = {}
    fitted_texts: list[str] = []


@dataclass(frozen=True)
class CalibrationFile:
    """Ollaya's file names no model and no texts."""

    calibration: Calibration
    model: _Model | None = None
    fitted_texts: Sequence[str] = ()


def calibration_json(
    calibration: Calibration,
    model_name: str,
    fingerprint: Fingerprint,
    fitted_texts: list[str],
    origin: str | None = None,
) -> str:
    """`fitted_texts` are short hashes of a few of the fit's texts, by which `eval` knows them again."""
    model = _Model.of(model_name, fingerprint, origin)
    fitted = {key: value for key, value in asdict(calibration).items() if key in _File.model_fields}
    stored = _File(format=FORMAT, model=model, fitted_texts=fitted_texts, **fitted)
    return stored.model_dump_json(indent=2) + "\n"


def load_calibration(
    path: Path, model_name: str, fingerprint: Fingerprint, origin: str | None = None
) -> Calibration:
    """Raises SettingsError if the file is not valid, or was fitted for another model."""
    stored = read_calibration(path)
    if stored.model:
        _check_model(path, stored.model, _Model.of(model_name, fingerprint, origin))
    return stored.calibration


def fitted_precision(path: Path, device: str) -> Precision | None:
    """None unless the file says that it was fitted on this kind of device."""
    try:
        model = read_calibration(path).model
    except SettingsError:
        # Loading it reports that.
        return None
    if model is None or model.device != device:
        return None
    return next((known for known in PRECISIONS if known == model.precision), None)


def read_calibration(path: Path) -> CalibrationFile:
    try:
        document = parse_json(read_text(path), ("calibration",))
        if isinstance(document, dict) and "format" in document:
            return _validated(path, document)
        if isinstance(document, dict) and document.keys() & {"temperature", "temperature_by_options"}:
            return CalibrationFile(bundle_calibration(path))
    except InvalidJobError as error:
        raise SettingsError(f"{path}: {error}") from error
    except ModelError as error:
        raise SettingsError(f"calibration: {error}") from error
    raise SettingsError(f"calibration: {path} is neither a file from `calibrate` nor one of Ollaya's")


def _validated(path: Path, document: dict[str, Any]) -> CalibrationFile:
    if document["format"] != FORMAT:
        found = ascii(document["format"])[:40]
        raise SettingsError(f"calibration: {path} has the format {found}, and this release reads {FORMAT}")
    try:
        stored = _File.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidJobError(("calibration", *first["loc"]), first["msg"]) from None
    return CalibrationFile(
        TypeAdapter(Calibration).validate_python(document), stored.model, stored.fitted_texts
    )


def _check_model(path: Path, fitted: _Model, loaded: _Model) -> None:
    parts = ("tokenizer", "layout", "head")
    differing = [part for part in parts if getattr(fitted, part) != getattr(loaded, part)]
    rebuilt = fitted.origin is not None and fitted.origin == loaded.origin
    if fitted.weights != loaded.weights and not rebuilt:
        differing.insert(0, "weights")
    if differing:
        raise SettingsError(
            f"calibration: {path} was fitted for another model: {fitted.described} differs from the loaded "
            f"{loaded.described} in its {' and '.join(differing)}; run `calibrate` again, or leave it out"
        )
    if fitted.weights != loaded.weights:
        log.warning(
            "the calibration was fitted on another build of this model; check your thresholds with `eval`",
            fitted=fitted.build,
            loaded=loaded.build,
        )
