"""A chat request's JSON: these models check it, and describe it in the OpenAPI document."""

from operator import not_
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation, StrictBool
from pydantic.json_schema import SkipJsonSchema

from nimble_worker.core.job_schema import EXAMPLE_PNG, EXAMPLE_TEXT, SharedThreshold
from nimble_worker.core.validation import Document, rule

# Sampling settings change nothing here and pass. These ask for a reply of another shape, or would go unread.
_NO_TOOLS = rule(not_, "are not supported; give the schema as response_format")
_ONE_CHOICE = rule((None, 1).__contains__, "must be 1, as the same request always gets the same answer")
_NO_LOGPROBS = rule(not_, "are not supported; the reply's nimble field has probabilities")
_NO_IMAGES = rule(not_, "is not read here; put each image in a message, as an image_url part")
_NO_GRAMMAR = rule(not_, "is not supported; give guided_choice, or a schema as response_format")
_Undocumented = SkipJsonSchema[Any]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(BaseModel):
    url: str = Field(
        description="A base64 data URI. No URL is fetched.",
        examples=[f"data:image/png;base64,{EXAMPLE_PNG}"],
    )


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class ChatMessage(BaseModel):
    role: str = Field(examples=["user"])
    content: str | list[TextPart | ImagePart | RefusalPart] | None = None


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class ResultFormat(BaseModel):
    type: Literal["text", "json_object"]


_EXAMPLE: Any = {
    "messages": [{"role": "user", "content": EXAMPLE_TEXT}],
    "response_format": {
        "type": "json_schema",
        "json_schema": {"schema": {"properties": {"wants_refund": {"type": "boolean"}}}},
    },
}


class ChatRequest(Document, json_schema_extra={"examples": [_EXAMPLE]}):
    expected = "an object with messages"

    tools: Annotated[_Undocumented, _NO_TOOLS] = None
    functions: Annotated[_Undocumented, _NO_TOOLS] = None
    n: Annotated[_Undocumented, _ONE_CHOICE] = None
    logprobs: Annotated[_Undocumented, _NO_LOGPROBS] = None
    images: Annotated[_Undocumented, _NO_IMAGES] = None
    assets: Annotated[_Undocumented, _NO_IMAGES] = None
    guided_regex: Annotated[_Undocumented, _NO_GRAMMAR] = None
    guided_grammar: Annotated[_Undocumented, _NO_GRAMMAR] = None
    guided_json: _Undocumented = None
    structured_outputs: SkipJsonSchema[dict[str, Any] | None] = None
    model: str | None = None
    stream: StrictBool | None = None
    stream_options: _Undocumented = None
    threshold: SharedThreshold = None
    # These stay plain JSON, for the readers that Paddler's routes use too.
    messages: SkipValidation[Annotated[list[ChatMessage], Field(min_length=1)]]
    guided_choice: SkipValidation[list[str] | None] = Field(None, description="The reply is one of these.")
    response_format: SkipValidation[SchemaFormat | ResultFormat | None] = None
