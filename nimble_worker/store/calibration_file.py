"""The file that `calibrate` writes and `--calibration` names, or Ollaya's file of that name."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nimble_worker.core.calibration import Adjustment, Calibration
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

    @classmethod
    def of(cls, name: str, fingerprint: Fingerprint, origin: str | None) -> "_Model":
        parts = fingerprint.model_dump(include={"weights", "tokenizer", "precision"})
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


def calibration_json(
    calibration: Calibration,
    model_name: str,
    fingerprint: Fingerprint,
    fitted_texts: list[str],
    origin: str | None = None,
) -> str:
    """`fitted_texts` are short hashes of a few of the fit's texts, by which `eval` knows them again."""
    stored = _File(
        format=FORMAT,
        model=_Model.of(model_name, fingerprint, origin),
        temperatures=dict(calibration.temperatures),
        question_sets={
            digest: {
                name: _Adjustment(temperature=fit.temperature, offsets=dict(fit.offsets))
                for name, fit in fitted.items()
            }
            for digest, fitted in calibration.question_sets.items()
        },
        fitted_texts=fitted_texts,
    )
    return stored.model_dump_json(indent=2) + "\n"


def load_calibration(
    path: Path, model_name: str, fingerprint: Fingerprint, origin: str | None = None
) -> Calibration:
    """Raises SettingsError if the file is not valid, or was fitted for another model."""
    stored = _read(path)
    if isinstance(stored, Calibration):
        return stored
    _check_model(path, stored.model, _Model.of(model_name, fingerprint, origin))
    sets = {
        digest: {name: Adjustment(fit.temperature, fit.offsets) for name, fit in fitted.items()}
        for digest, fitted in stored.question_sets.items()
    }
    return Calibration(stored.temperatures, sets)


def fit_of(path: Path) -> tuple[set[str], set[str]]:
    """The question sets that the file was fitted on, and its sample of their texts' hashes."""
    stored = _read(path)
    if isinstance(stored, Calibration):
        return set(), set()
    return set(stored.question_sets), set(stored.fitted_texts)


def fitted_precision(path: Path, device: str) -> Precision | None:
    """None unless the file says that it was fitted on this kind of device."""
    try:
        stored = _read(path)
    except SettingsError:
        # Loading it reports that. `pull` may run before the file is there.
        return None
    if isinstance(stored, Calibration) or stored.model.device != device:
        return None
    return next((known for known in PRECISIONS if known == stored.model.precision), None)


def _read(path: Path) -> _File | Calibration:
    try:
        document = parse_json(read_text(path), ("calibration",))
    except InvalidJobError as error:
        raise SettingsError(f"{path}: {error}") from error
    if isinstance(document, dict) and "format" in document:
        return _ours(path, document)
    if not (isinstance(document, dict) and document.keys() & {"temperature", "temperature_by_options"}):
        raise SettingsError(f"calibration: {path} is neither a file from `calibrate` nor one of Ollaya's")
    try:
        return bundle_calibration(path)
    except ModelError as error:
        raise SettingsError(f"calibration: {error}") from error


def _ours(path: Path, document: dict[str, Any]) -> _File:
    if document["format"] != FORMAT:
        found = ascii(document["format"])[:40]
        raise SettingsError(f"calibration: {path} has the format {found}, and this release reads {FORMAT}")
    try:
        return _File.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        raise SettingsError(
            f"{path}: {InvalidJobError(('calibration', *fault['loc']), fault['msg'])}"
        ) from None


def _check_model(path: Path, fitted: _Model, loaded: _Model) -> None:
    differing = [part for part in ("tokenizer", "layout") if getattr(fitted, part) != getattr(loaded, part)]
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
