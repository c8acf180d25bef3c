"""How an image becomes the square that an encoder reads, as preprocessor_config.json says."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, model_validator

from nimble_worker.checkpoints.files import validated
from nimble_worker.core.errors import ModelError
from nimble_worker.images.headers import Header
from nimble_worker.images.sizes import Size

PREPROCESSOR_FILE = "preprocessor_config.json"

# What each of transformers' processors assumes where its file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "Bit": {
        "size": 224,
        "resample": 3,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
}
_CLASS_SUFFIXES = ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")

_Side = Annotated[int, Field(ge=1, le=2048)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_FOR_EACH_CHANNEL = BeforeValidator(lambda value: (value,) * 3 if isinstance(value, int | float) else value)


class _Sides(BaseModel, extra="forbid", frozen=True):
    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None

    @model_validator(mode="before")
    @classmethod
    def _stated(cls, sides: object) -> object:
        if isinstance(sides, int):
            return {"height": sides, "width": sides}
        return _without_nulls(sides) if isinstance(sides, dict) else sides

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.model_fields_set not in ({"height", "width"}, {"shortest_edge"}):
            raise ValueError("must have a height and a width, or a shortest_edge")
        return self

    def of(self, image: Size) -> Size:
        if self.shortest_edge:
            return Size(*(self.shortest_edge * side // min(image) for side in image))
        return Size(self.width or 0, self.height or 0)


class Preprocessing(BaseModel):
    """The fields are the file's own."""

    model_config = ConfigDict(frozen=True)

    do_resize: Literal[True] = True
    do_pad: Literal[False] = False
    size: _Sides
    resample: Literal[2, 3]  # Pillow's bilinear and bicubic
    do_center_crop: bool = False
    crop_size: _Sides | None = None
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    do_normalize: bool = True
    image_mean: Annotated[tuple[FiniteFloat, FiniteFloat, FiniteFloat], _FOR_EACH_CHANNEL]
    image_std: Annotated[tuple[_Positive, _Positive, _Positive], _FOR_EACH_CHANNEL]

    @model_validator(mode="after")
    def _gives_one_square(self) -> Self:
        """A graph is built for one grid of patches."""
        if not self.side or self._last_step != _Sides(height=self.side, width=self.side):
            name = "crop_size" if self.do_center_crop else "size"
            raise ValueError(
                f"{name}: every image must come out as the same square; give a height and a width"
            )
        if self.side > min(self.size.of(Size(1, 1))):
            raise ValueError("crop_size: is larger than size, and images are not padded")
        return self

    @property
    def _last_step(self) -> _Sides | None:
        return self.crop_size if self.do_center_crop else self.size

    @property
    def side(self) -> int:
        return (self._last_step and self._last_step.height) or 0

    def pixels(self, header: Header) -> NDArray[np.uint8]:
        from nimble_worker.images.decoding import decode
        from nimble_worker.images.resizing import resized

        square = Size(self.side, self.side)
        return np.asarray(resized(decode(header), self.size.of(header.size), self.resample, square))

    def gain_and_shift(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """For each channel: the model reads a pixel's level times the one, plus the other."""
        mean, std = map(
            np.array, (self.image_mean, self.image_std) if self.do_normalize else ([0] * 3, [1] * 3)
        )
        return (self.rescale_factor if self.do_rescale else 1) / std, -mean / std


def read_preprocessing(document: dict[str, Any], usual_processor: str) -> Preprocessing:
    """`usual_processor` is the model's, for a file that names none."""
    stated = _without_nulls(document)
    named = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    classes = {kind + suffix: kind for kind in _DEFAULTS for suffix in _CLASS_SUFFIXES}
    kind = classes.get(str(named)) if named else usual_processor
    if kind is None:
        raise ModelError(f"{PREPROCESSOR_FILE}: {named!a} is not ViTImageProcessor or BitImageProcessor")
    settings = _DEFAULTS[kind] | stated
    if isinstance(settings["size"], int) and not settings.get("default_to_square", kind == "ViT"):
        settings["size"] = {"shortest_edge": settings["size"]}
    return validated(Preprocessing, settings, PREPROCESSOR_FILE, ModelError)


def _without_nulls(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if value is not None}
