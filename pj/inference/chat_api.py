"""OpenAI's chat format: a Call as a request, and a completion as a Reply."""

import base64
import io
import json
import math
import re
from typing import Any

from PIL import Image

from pj.images import ImageSource, load_image
from pj.inference.calls import Call, Reply
from pj.sampling import Sampling

# The server tokenizes for us, so only a zero-width space can keep these in a user's text from acting as markup.
CONTROL_TOKEN = re.compile(r"<(?=\|[^|<>\s]+\|>|(?:image|video|global-img|\w+_(?:of|around)_\w+|row_\d_col_\d)>)")
LIMITS = ("max_tokens", "max_completion_tokens")  # two names for one setting


def messages_of(call: Call, max_pixels: int | None) -> list[Any]:
    images = (_image(source, max_pixels) for source in call.images)
    messages = []
    for message in call.messages:
        parts = [
            next(images) if part["type"] == "image" else part | {"text": CONTROL_TOKEN.sub("<\u200b", part["text"])}
            for part in message["content"]
        ]
        is_plain = message["role"] != "user" and len(parts) == 1  # some servers take parts from the user alone
        messages.append({"role": message["role"], "content": parts[0]["text"] if is_plain else parts})
    return messages


def settings_of(call: Call, sampling: Sampling) -> dict[str, Any]:
    """All spelled out, or vLLM would fill them in from the model's own defaults. The last are the first given up."""
    settings: dict[str, Any] = {"temperature": sampling.temperature, **dict.fromkeys(LIMITS, sampling.max_tokens)}
    if sampling.temperature:
        settings |= {"top_p": sampling.top_p, "seed": call.seed % 2**31, "top_k": sampling.top_k}
    if sampling.schema:
        form = {"name": "reply", "strict": True, "schema": json.loads(sampling.schema)}
        settings["response_format"] = {"type": "json_schema", "json_schema": form}
    settings |= {"repetition_penalty": 1.0, "skip_special_tokens": False}
    if call.open_thinking:
        settings["chat_template_kwargs"] = {"open_thinking": True}  # only an export's template knows this switch
    return settings


def reply_from(completion: Any) -> Reply:
    try:
        [choice] = completion.choices
        content, ending = choice.message.content, choice.finish_reason
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"its reply is not a chat completion: {completion!r}") from None
    counts = (getattr(completion.usage, f"{part}_tokens", None) for part in ("prompt", "completion"))
    tokens = tuple(count if isinstance(count, int) else 0 for count in counts)
    if not isinstance(content, str) or (not content and ending in ("length", "content_filter")):
        advice = ": raise --max_response_tokens" if ending == "length" else ""
        error = f"the server returned no content (finish_reason {ending}){advice}"
        return Reply(error=error, failed=True, tokens=tokens)
    reasoning = getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None)
    text = f"{reasoning}</think>{content}" if reasoning and "</think>" not in content else content
    return Reply(text, complete=ending != "length", tokens=tokens)


def _image(source: ImageSource, max_pixels: int | None) -> dict[str, Any]:
    """As PNG, so that the server sees the pixels that a local engine would."""
    image, file = load_image(source), io.BytesIO()
    if max_pixels and (scale := math.sqrt(max_pixels / (image.width * image.height))) < 1:
        image = image.resize([max(1, int(side * scale)) for side in image.size], Image.Resampling.BICUBIC)
    image.save(file, "PNG", compress_level=3)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
