"""OpenAI's messages and tools, in the form that chat templates take."""

from typing import Any

from hf_exq.serve.bodies import (
    Called,
    ChatBody,
    Content,
    Function,
    InputItem,
    Message,
    ResponsesBody,
    ToolCall,
    read_json,
    validated,
)
from hf_exq.serve.errors import ApiError

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image")


def _content(content: Content, urls: list[str]) -> str | list[dict[str, str]]:
    """Plain text, unless it has images. Those join `urls`."""
    if isinstance(content, str):
        return content
    parts = []
    for part in content:
        if part.type in _TEXT_PARTS and (text := part.refusal if part.text is None else part.text) is not None:
            parts.append({"type": "text", "text": text})
        elif part.type in _IMAGE_PARTS and (url := part.image_url) is not None:
            urls.append(url if isinstance(url, str) else url.url)
            parts.append({"type": "image"})
        else:
            raise ApiError(f"A part of type {part.type!r} has no text or image_url. Only those two kinds are taken.")
    return parts if {"type": "image"} in parts else " ".join(part["text"] for part in parts)


def _call(call: ToolCall) -> dict[str, Any]:
    name, arguments = call.function.name, call.function.arguments
    if isinstance(arguments, str):  # templates go through them as a mapping
        arguments = read_json(arguments or "{}", f"The arguments string of the call to {name!r}")
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turns_of(messages: list[Message], knows_developers: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Also the URLs of their images."""
    turns: list[dict[str, Any]] = []
    urls: list[str] = []
    for message in messages:
        turn = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        turn["role"] = "system" if message.role == "developer" and not knows_developers else message.role
        turn["content"] = _content(message.content, urls)
        if message.tool_calls:
            turn["tool_calls"] = list(map(_call, message.tool_calls))
        turns.append(turn)
    return turns, urls


def tools_of(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Responses' flat ones are nested. Keys keep their order, as templates print them."""
    nested = []
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            raise ApiError(f"tools.{index} is of type {tool['type']!r}. Only functions are taken.", f"tools.{index}")
        if "function" not in tool:
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        validated(Function, tool["function"], "tools")
        nested.append(tool)
    return nested


def _messages(items: list[InputItem]) -> list[Message]:
    messages: list[Message] = []
    reasoning = None
    for item in items:
        last = messages[-1] if messages else None
        if item.role is not None:
            messages.append(Message(role=item.role, content=item.content))
        elif item.type == "reasoning":
            reasoning = str(_content(item.content, []))
            continue
        elif item.type == "function_call":
            if last is None or last.role != "assistant":
                messages.append(last := Message(role="assistant"))
            last.tool_calls.append(ToolCall(id=item.call_id, function=Called(name=item.name, arguments=item.arguments)))
        elif item.type == "function_call_output":
            messages.append(Message(role="tool", tool_call_id=item.call_id, content=item.output))
        elif last is not None and last.role == "user" and isinstance(last.content, list):
            last.content.append(item)
        else:
            messages.append(Message(role="user", content=[item]))
        if reasoning is not None and messages[-1].role == "assistant":
            messages[-1].reasoning_content, reasoning = reasoning, None
    return messages


def as_chat(body: ResponsesBody) -> ChatBody:
    messages = [Message(role="user", content=body.input)] if isinstance(body.input, str) else _messages(body.input)
    if not messages:
        raise ApiError("input has no message.", "input")
    if body.instructions:
        text = body.instructions
        if messages[0].role in ("system", "developer"):  # many templates take only one such turn
            text += f"\n\n{_content(messages.pop(0).content, [])}"
        messages.insert(0, Message(role="system", content=text))
    return ChatBody.model_construct(
        **{name: value for name, value in body if name in ChatBody.model_fields},
        messages=messages,
        max_completion_tokens=body.token_limit,
        logprobs="message.output_text.logprobs" in body.include or body.top_logprobs > 0,
        response_format=body.text.format,
        reasoning_effort=body.reasoning.effort,
    )
