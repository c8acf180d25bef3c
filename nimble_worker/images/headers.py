"""What is known of a job's images before any is decoded, and the limits that they are held to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.images import Image
from nimble_worker.images.containers import Container, read_container
from nimble_worker.images.sizes import Size

# A 64-megapixel photograph fits. Decoded, this many take 256 MiB.
MAX_PIXELS = 2**26
MAX_JOB_PIXELS = 2 * MAX_PIXELS
MAX_SIDE = 65_535


@dataclass(frozen=True, slots=True)
class Header:
    location: Location
    container: Container

    @property
    def size(self) -> Size:
        """As it is shown: EXIF's orientations 5 to 8 exchange the sides."""
        stored = self.container.size
        return Size(stored.height, stored.width) if self.container.orientation >= 5 else stored

    @property
    def warnings(self) -> tuple[str, ...]:
        if not self.container.animated:
            return ()
        return (str(InvalidJobError(self.location, "is animated, and only its first frame was read")),)


def read_headers(images: Sequence[Image]) -> list[Header]:
    headers, pixels = [], 0
    for image in images:
        headers.append(header := _header(image))
        pixels += math.prod(header.size)
        if pixels > MAX_JOB_PIXELS:
            raise InvalidJobError(
                image.location, f"brings the job's images to {pixels} pixels; the limit is {MAX_JOB_PIXELS}"
            )
    return headers


def _header(image: Image) -> Header:
    header = Header(image.location, read_container(image.data, image.location))
    width, height = header.size
    if not (0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE):
        raise InvalidJobError(
            image.location,
            f"is {width} x {height} pixels; an image may have 1 to {MAX_PIXELS}, and {MAX_SIDE} on a side",
        )
    return header
