"""The state that an operator gives a balancer, and the balancer gives its agents."""

from typing import Generic, Literal, TypeVar

from pydantic import Field

from nimble_worker.paddler.parameters import CommonParameters
from nimble_worker.paddler.wire import WireModel

Parameters_co = TypeVar("Parameters_co", bound=CommonParameters, covariant=True)


class HuggingFaceFile(WireModel):
    filename: str
    repo_id: str
    revision: str


class HuggingFaceModel(WireModel):
    file: HuggingFaceFile = Field(alias="HuggingFace")


class LocalModel(WireModel):
    path: str = Field(alias="LocalToAgent")


class Url(WireModel):
    url: str


class UrlModel(WireModel):
    """Only Paddler 4 has this one."""

    location: Url = Field(alias="Url")


ModelReference = Literal["None"] | HuggingFaceModel | LocalModel | UrlModel


class ChatTemplate(WireModel):
    content: str


class DesiredState(WireModel, Generic[Parameters_co]):
    """What `SetState` carries. Subscript it with the release's parameters."""

    chat_template_override: ChatTemplate | None = None
    inference_parameters: Parameters_co
    model: ModelReference
    multimodal_projection: ModelReference


class BalancerDesiredState(DesiredState[Parameters_co], Generic[Parameters_co]):
    """The body of `/api/v1/balancer_desired_state`."""

    use_chat_template_override: bool
