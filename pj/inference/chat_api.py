"""The chat completions format: a Call as a request, and a response as a Reply."""

import base64
import io
import json
import re
from typing import Any

from PIL import Image

from pj.data.images import ImageSource, load_image, plain_jpeg, scaled_down
from pj.engines import Sampling
from pj.inference.calls import Call, Reply
from pj.inference.expected import Token, worth_keeping

TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")  # two names for one setting
PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}  # all off
MAX_PNG_BYTES = 3_500_000  # in base64, this is just under the 5 MB that the strictest servers allow an image
FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
CUT_OFF = ("length", "max_tokens", "model_length")
# The server tokenizes the text, so a zero-width space is inserted to keep these from becoming special tokens.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")


def request_messages(call: Call, max_pixels: int | None) -> list[Any]:
    images = (_image_part(source, max_pixels) for source in call.images)
    messages = []
    for message in call.messages:
        parts = [
            next(images) if part["type"] == "image" else part | {"text": CONTROL_TOKEN.sub("<\u200b", part["text"])}
            for part in message["content"]
        ]
        is_plain = message["role"] != "user" and len(parts) == 1  # some servers accept content parts only from the user
        messages.append({"role": message["role"], "content": parts[0]["text"] if is_plain else parts})
    return messages


def _image_part(source: ImageSource, max_pixels: int | None) -> dict[str, Any]:
    """The pixels that a local engine would see, unless a lossless file would be too large to send."""
    image = scaled_down(whole := load_image(source), max_pixels)
    kind, content = "jpeg", plain_jpeg(source) if image is whole else None
    if content is None:
        kind, content = "png", _encoded(image, "PNG", compress_level=3)
    if kind == "png" and len(content) > MAX_PNG_BYTES:
        kind, content = "jpeg", _encoded(image, "JPEG", quality=95)
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{base64.b64encode(content).decode()}"}}


def _encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def request_settings(call: Call, sampling: Sampling) -> dict[str, Any]:
    """All explicit, or vLLM would use the model's generation config. On a rejection, later ones are dropped first."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, **dict.fromkeys(TOKEN_LIMITS, sampling.max_tokens)}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    settings |= {**PENALTIES, "min_p": 0.0, "skip_special_tokens": False}
    if sampling.top_logprobs:
        settings |= {"logprobs": True, "top_logprobs": sampling.top_logprobs}
    if call.skip_thinking:
        settings["chat_template_kwargs"] = {"enable_thinking": False}
    elif call.open_thinking:
        settings["chat_template_kwargs"] = {"open_thinking": True}  # only an export's template knows this switch
    return settings


def parse_reply(completion: Any) -> Reply:
    """A reply that the server broke off is a failed call, whatever text it has."""
    try:
        [choice] = completion.choices
        content, ending = choice.message.content, choice.finish_reason and choice.finish_reason.lower()
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the server's reply is not a chat completion: {completion!r}") from None
    counts = (getattr(completion.usage, f"{part}_tokens", None) for part in ("prompt", "completion"))
    tokens = tuple(count if isinstance(count, int) else 0 for count in counts)
    reasoning = getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None)
    if isinstance(content, list):
        reasoning, content = reasoning or _joined(content, "thinking"), _joined(content, "text")
    ending = "error" if getattr(choice, "error", None) else ending
    if ending not in FINISHED + CUT_OFF:
        return Reply(error=f"the server broke off its reply (finish_reason {ending})", failed=True, tokens=tokens)
    if not isinstance(content, str) or (not content and ending in CUT_OFF):
        advice = ": raise --max_response_tokens" if ending in CUT_OFF else ""
        return Reply(
            error=f"the server returned no content (finish_reason {ending}){advice}", failed=True, tokens=tokens
        )
    text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
    return Reply(text, complete=ending in FINISHED, tokens=tokens, logprobs=_logprobs(choice, content))


def _logprobs(choice: Any, content: str) -> list[Token]:
    """Empty unless the server gave the likeliest tokens at each place."""
    places = getattr(choice.logprobs, "content", None) or []
    if not any(place.top_logprobs for place in places):
        return []
    tokens = [(own.token, own.logprob, [(top.token, top.logprob) for top in own.top_logprobs or ()]) for own in places]
    return worth_keeping(tokens, content)


def _joined(parts: list[Any], key: str) -> str:
    """A part's thinking may itself be a list of parts."""
    values = [part.get(key) if isinstance(part, dict) else part if key == "text" else None for part in parts]
    return "".join(_joined(value, "text") if isinstance(value, list) else str(value or "") for value in values)
