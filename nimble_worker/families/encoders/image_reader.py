"""A job as an image encoder reads it: one image, and nothing beside it."""

import hashlib
from importlib.util import find_spec

from nimble_worker.core.errors import InvalidJobError, ModelError
from nimble_worker.core.images import from_base64, local_images
from nimble_worker.core.job import Job
from nimble_worker.families.encoders.preprocessing import Preprocessing
from nimble_worker.images.headers import Header, read_headers
from nimble_worker.prompts.plan import Plan, Tile, Tree, check_length

# Four pixels, each of another colour. A change here changes the canary's digests.
_EXAMPLE_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAFklEQVR4"
    "2mO4oyEnt8CGQcTmxK87UQAg1AVlkhpC5wAAAABJRU5ErkJggg=="
)
_IN_A_FILE = "(for a file of rows, give --no-text)"


class ImageReader:
    """A job's `max_image_side` is not applied, as every image is resized anyway."""

    example = Job("", (), logits=True, images=local_images(from_base64(_EXAMPLE_PNG)))

    def __init__(self, preprocessing: Preprocessing, tokens: int) -> None:
        if find_spec("PIL") is None:
            raise ModelError(
                "this model reads images, which needs Pillow: pip install 'nimble-worker[vision]'"
            )
        from nimble_worker.images.decoding import DECODERS_VERSION

        self._preprocessing, self.max_prompt_tokens = preprocessing, tokens
        self.version = f"image-1-{_digest(preprocessing.model_dump_json())}+{_digest(DECODERS_VERSION)}"

    def text(self, job: Job) -> str:
        size, side = _only_image(job).size, self._preprocessing.side
        width, height = resized = self._preprocessing.size.of(size)
        crop = f", of which the central {side} x {side} are read" if resized != (side, side) else ""
        return f"<an image of {size.width} x {size.height} pixels, resized to {width} x {height}{crop}>"

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        header, tokens = _only_image(job), self.max_prompt_tokens
        check_length(tokens, tokens, max_prompt_tokens, header.location)
        tile = Tile(self._preprocessing.pixels(header), 0)
        return Plan((Tree((0,) * tokens, ((),), tiles=(tile,)),), header.warnings)


def _only_image(job: Job) -> Header:
    if not job.images:
        raise InvalidJobError(
            ("images",), f"is missing; this model reads one image, and no text {_IN_A_FILE}"
        )
    image, *others = job.images
    if others:
        raise InvalidJobError(
            others[0].location, "is one image too many; this model reads one, so send a job for each"
        )
    state = job.state.strip() if isinstance(job.state, str) else job.state
    if state and state != image.placeholder:
        raise InvalidJobError(
            ("state",), f"would be ignored, as this model reads no text; send the image alone {_IN_A_FILE}"
        )
    return read_headers([image])[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
