"""What a request may hold. A field that is not here is refused, as it might have been meant to change the answer."""

import codecs
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json

from hf_exq.serve import limits
from hf_exq.serve.errors import ApiError

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or each of a million wrong items would get its own error
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=1e6)]
TopK = Annotated[int, Field(ge=-1, lt=1 << 31)]
Repetition = Annotated[float, Field(ge=1e-3, le=1e3)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Tokens = Items[Annotated[StrictInt, Field(ge=0, lt=1 << 31)]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]

# They are for OpenAI's accounts, storage and speed, and change no answer.
_IDLE = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "storage_routing", "access_programs", "max_tool_calls",
}  # fmt: skip


class Open(BaseModel):
    """Null means a field's default. Clients send back objects that they were given, so other fields are dropped."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value is not None and name not in _IDLE}
        if cls.model_config.get("extra") == "forbid" and (unknown := kept.keys() - cls.model_fields.keys()):
            raise ValueError(f"this server cannot set {min(unknown)}. Leave it out")
        return kept


class Closed(Open):
    model_config = ConfigDict(extra="forbid")


class GenerationSettings(Closed):
    """transformers' names for them."""

    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Repetition | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1024)] | None = None
    min_new_tokens: Count | None = None
    max_new_tokens: Count | None = None


def _read_settings(text: Any) -> Any:
    try:
        settings = from_json(text) if isinstance(text, str) else None
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise ValueError("it must be a string that holds a JSON object")
    for name, value in settings.items():
        if name in GenerationSettings.model_fields and not isinstance(value, int | float):
            raise ValueError(f"{name} in it must be a number, true or false")
    return settings


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Open):
    include_usage: bool = False


class Body(Closed):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    seed: int | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    repetition_penalty: Repetition | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: Annotated[dict[Count, Annotated[float, Field(ge=-1e30, le=1e30)]], Field(max_length=limits.BIASES)] = {}
    stop: Annotated[
        Items[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]],
        Field(max_length=limits.STOP_STRINGS),
        BeforeValidator(_listed),
    ] = []
    ignore_eos: bool = False
    max_tokens: Count | None = None
    generation_config: Annotated[GenerationSettings, BeforeValidator(_read_settings)] = GenerationSettings()

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(Body):
    prompt: str | Items[str] | Tokens | Items[Tokens]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: int = 1
    suffix: Literal[""] = ""


class Function(Open):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class JsonSchema(Open):
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(JsonSchema):
    """Chat has its schema under `json_schema`, and Responses in the format itself."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class Name(Open):
    name: str


class NamedChoice(Open):
    type: Literal["function"]
    function: Name | None = None  # in chat
    name: str | None = None  # in Responses


class Conversation(Body):
    tools: Annotated[Items[dict[str, Any]], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}


class ImageUrl(Open):
    url: str


class Part(Open):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None


Content = str | Items[Part]


class Called(Open):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Open):
    id: str = ""
    function: Called


class Message(Open):
    role: str
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None


def _objects(messages: Any) -> Any:
    if not isinstance(messages, list) or not all(
        isinstance(each, dict) and isinstance(each.get("content"), str | list | None) for each in messages
    ):
        raise ValueError("it must be a list of objects, each with a role and its text")
    return messages


class ChatBody(Conversation):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES), BeforeValidator(_objects)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Effort | None = None
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class InputItem(Part):
    """A message, a part of one, reasoning, a function's call or its output."""

    type: str = "message"
    role: str | None = None
    content: Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""


class TextOptions(Closed):
    format: ResponseFormat = ResponseFormat()
    verbosity: Literal["medium"] = "medium"


class Reasoning(Open):
    effort: Effort | None = None


class ResponsesBody(Conversation):
    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    n: Literal[1] = 1
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_output_tokens is None else self.max_output_tokens


Kind = TypeVar("Kind", bound=BaseModel)


def read_json(data: bytes | str, what: str = "The body") -> Any:
    """It refuses lone surrogates, which no tokenizer takes, and nesting beyond 200 levels."""
    try:
        return from_json(data.removeprefix(codecs.BOM_UTF8) if isinstance(data, bytes) else data, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"{what} is not JSON in UTF-8 ({error}).") from None


def validated(kind: type[Kind], given: Any, within: str | None = None) -> Kind:
    """`within` is the field that it came from, if not the whole body."""
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = max(failure.errors(include_input=False), key=lambda each: len(each["loc"]))  # a union's likeliest
    path = [str(each) for each in (within, *error["loc"]) if str(each).replace("_", "").isalnum() and each is not None]
    param = ".".join(each for each in path if each != "str") or None
    raise ApiError(f"{param or 'The request'}: {error['msg'].removeprefix('Value error, ')}.", param)
