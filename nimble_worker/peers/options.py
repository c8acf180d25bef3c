"""A peer's options: one that is not known here could change the answer, so it is refused."""

from pydantic import model_validator

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.validation import Document


class Options(Document):
    expected = "an object"

    @model_validator(mode="before")
    @classmethod
    def _all_known(cls, body: object) -> object:
        for key, value in body.items() if isinstance(body, dict) else ():
            if value is not None and key not in cls.model_fields:
                raise InvalidJobError((key,), "is not supported here; leave it out")
        return body
