"""Images in JSON: Ollama's `images` list, TypeSafe's `assets` object, and data URIs.

Whoever sends these may be on another machine, so nothing here opens a path or a URL.
"""

import binascii
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.images import Image

IMAGE_FIELDS = ("images", "assets")

_DATA_URI = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
# A JPEG's base64 begins with a slash too.
_URL_OR_PATH = re.compile(r"\s*(?:[a-z][a-z0-9+.-]{0,30}:|[~.\\]|/(?!9j/))", re.IGNORECASE)
_SEND_CONTENT = "send the file's content, in base64 or a base64 data URI: no URL is fetched and no path read"


def images_in(document: Mapping[str, Any], parts: Mapping[str, bytes] | None = None) -> Iterator[Image]:
    """A job's `images`, then its `assets`. `parts` are the files of a multipart request, by name."""
    for slip in ("image", "image_url", "asset"):
        if document.get(slip):
            raise InvalidJobError((slip,), "is not a field of a job; did you mean images, a list?")
    yield from listed_images(document.get("images"), ("images",))
    if not isinstance(assets := document.get("assets"), dict | None):
        raise InvalidJobError(("assets",), "must be an object that maps placeholders to images")
    assets, parts = assets or {}, parts or {}
    for placeholder, asset in assets.items():
        at = ("assets", placeholder)
        if not placeholder.strip():
            raise InvalidJobError(at, "has a blank placeholder")
        yield Image(_asset_data(asset, parts, at), at, placeholder)
    if unclaimed := [name for name in parts if all(asset.get("part") != name for asset in assets.values())]:
        raise InvalidJobError(
            ("assets",),
            f"has no entry for the request's part {unclaimed[0][:48]!r}; a part named images needs none",
        )


def listed_images(listed: object, at: Location) -> Iterator[Image]:
    if not isinstance(listed, list | None):
        raise InvalidJobError(at, "must be a list of base64 strings")
    for index, text in enumerate(listed or ()):
        yield Image(decoded(text, (*at, index)), (*at, index))


def decoded(text: object, at: Location) -> bytes:
    """The file in base64 text, bare or in a data URI. Line breaks and missing padding are let pass."""
    if not isinstance(text, str):
        raise InvalidJobError(at, f"must be a string; {_SEND_CONTENT}")
    if heading := _DATA_URI.match(text):
        text = text[heading.end() :]
    elif _URL_OR_PATH.match(text):
        raise InvalidJobError(at, f"is a URL or a path; {_SEND_CONTENT}")
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise InvalidJobError(at, f"is not valid base64; {_SEND_CONTENT}") from None


def encoded_size(document: Mapping[str, Any]) -> int:
    """The characters that a checked job spends on its images."""
    inline = (asset.get("data_base64") for asset in (document.get("assets") or {}).values())
    return sum(len(text) for text in (*(document.get("images") or ()), *inline) if isinstance(text, str))


def fields_of(images: Sequence[Image]) -> dict[str, Any]:
    """The reverse of `images_in`, for images in the order that it gives."""
    listed = [_encoded(image) for image in images if image.placeholder is None]
    assets = {
        image.placeholder: {"type": "image", "data_base64": _encoded(image)}
        for image in images
        if image.placeholder is not None
    }
    return {name: value for name, value in zip(IMAGE_FIELDS, (listed, assets), strict=True) if value}


def _encoded(image: Image) -> str:
    text = binascii.b2a_base64(image.data, newline=False).decode()
    return f"data:;base64,{text}" if _URL_OR_PATH.match(text) else text


def _asset_data(asset: object, parts: Mapping[str, bytes], at: Location) -> bytes:
    """Its `format` is not read: a file's own first bytes say what it is."""
    if not isinstance(asset, dict):
        raise InvalidJobError(at, 'must be an object such as {"type": "image", "data_base64": "..."}')
    if asset.get("type") not in (None, "image"):
        raise InvalidJobError((*at, "type"), 'must be "image"')
    if (part := asset.get("part")) is not None:
        if not isinstance(part, str) or part not in parts:
            raise InvalidJobError((*at, "part"), "names no part of a multipart/form-data request")
        return parts[part]
    if asset.get("data_base64") is None:
        raise InvalidJobError(at, f"has neither data_base64 nor part; {_SEND_CONTENT}")
    return decoded(asset["data_base64"], (*at, "data_base64"))
