"""What all of Paddler's wire types share: serde's strictness and Rust's number ranges."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

I32_MAX = 2**31 - 1
_F32_MAX = 3.4028235e38

I32 = Annotated[int, Field(ge=-(2**31), le=I32_MAX)]
U32 = Annotated[int, Field(ge=0, le=2**32 - 1)]
U64 = Annotated[int, Field(ge=0, le=2**64 - 1)]
F32 = Annotated[float, Field(ge=-_F32_MAX, le=_F32_MAX, allow_inf_nan=False)]


class WireModel(BaseModel):
    """An object as Paddler reads it: no unknown key, and neither `1.0` nor `true` for `1`."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, serialize_by_alias=True)


def describe(error: ValidationError) -> str:
    """Name the first field at fault and the rule it broke, without repeating its value."""
    fault = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(part) for part in fault["loc"])
    return f"{field}: {fault['msg']}" if field else fault["msg"]
