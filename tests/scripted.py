"""An OpenAI-compatible server on loopback that says what a script tells it to, and judges with known faults."""

import base64
import io
import json
import math
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import permutations

import forked
from PIL import Image
from support import write_lines

from pj.data.answers import final_answer

DROP = object()  # hang up without a word
USAGE = {"prompt_tokens": 100, "completion_tokens": 10}
COLOURS = ("red", "green", "blue")


@dataclass
class Asked:
    body: dict
    key: str

    def __post_init__(self):
        *system, user = self.body["messages"]
        self.system = system[0]["content"] if system else None
        self.text = "".join(part.get("text", "") for part in user["content"])
        urls = [part["image_url"]["url"] for part in user["content"] if "image_url" in part]
        self.images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        question, *self.responses = re.split(r"\n\n\[Assistant(?: \d+)?'s Answer\]\n", self.text)
        self.question = question.partition("[Question]\n")[2]

    @property
    def colour(self):
        """None for a black image, or none."""
        pixel = self.images[0].getpixel((16, 16)) if self.images else (0, 0, 0)
        return COLOURS[pixel.index(max(pixel))] if max(pixel) else None


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def completion(content, finish_reason="stop", **message):
    return Raw(
        200, {"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}], "usage": USAGE}
    )


def with_logprobs(*pieces, content=None, **message):
    """Each piece is a sure token, or {token: probability} with the written token first."""
    places = [piece if isinstance(piece, dict) else {piece: 1.0} for piece in pieces]
    tops = [[{"token": token, "logprob": math.log(chance)} for token, chance in place.items()] for place in places]
    reply = completion(content or "".join(top[0]["token"] for top in tops), **message)
    reply.body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
    return reply


def refusal(status, message, **headers):
    return Raw(status, {"error": {"message": message}}, {name.replace("_", "-"): v for name, v in headers.items()})


def verdict(*scores):
    return "<think>Hm.</think>" + "".join(f"<answer>{score}</answer>" for score in scores)


@contextmanager
def serving(script):
    """Yields the endpoint, and the list of what was asked. The script returns a text, a Raw or DROP."""
    log = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            log.append(asked := Asked(body, self.headers.get("Authorization", "").removeprefix("Bearer ")))
            if (reply := script(asked)) is DROP:
                return
            reply = completion(reply) if isinstance(reply, str) else reply
            if len(asked.text) > 2000 and isinstance(reply.body, dict) and reply.body.get("usage") is USAGE:
                reply = replace(reply, body=reply.body | {"usage": None})  # so few tokens would mean a cut prompt
            pieces = reply.body if isinstance(reply.body, Iterator) else [json.dumps(reply.body).encode()]
            length = {"Content-Length": len(pieces[0])} if isinstance(pieces, list) else {}
            self.send_response(reply.status)
            for name, value in {"Content-Type": "application/json", **length, **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines(pieces)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, address):
            if not isinstance(sys.exception(), ConnectionError):  # a client may give up, or be killed
                super().handle_error(request, address)

    earlier = set(threading.enumerate())
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", log
            # A client that gives up leaves calls under way. With the server gone they would retry during later tests.
            for thread in set(threading.enumerate()) - earlier:
                if thread.name.endswith("(worker)"):
                    thread.join(30)
                    assert not thread.is_alive(), "a call is still under way"
        finally:
            server.shutdown()


@contextmanager
def killed_after(calls, script, command, out, monkeypatch):
    """Kills the command once so many replies are saved. Yields the endpoint, and the body of each call answered.

    Later runs send another key, since the killed one's last requests may reach the server long after its death.
    """
    answered, lock, killed = [], threading.Lock(), threading.Event()

    def stalling(asked):
        with lock:
            if is_answered := asked.key == "later" or len(answered) < calls:
                answered.append(json.dumps(asked.body))
        return script(asked) if is_answered else killed.wait() and DROP

    with serving(stalling) as (endpoint, _):
        with forked.Ranks(*command, "--endpoint", endpoint, "--out", out) as process:
            process.until(lambda: sum(path.read_text().count("\n") for path in out.glob("replies/*")) == calls)
        killed.set()
        monkeypatch.setenv("OPENAI_API_KEY", "later")
        yield endpoint, answered


def write_patches(folder, **changes):
    """Six triplets: each colour, with each other colour as the misreading. r_p is the more fluent."""
    rows = []
    for i, (right, wrong) in enumerate(permutations(COLOURS, 2)):
        Image.new("RGB", (32, 32), tuple((200 + i) * (colour == right) for colour in COLOURS)).save(folder / f"{i}.png")
        responses = [f"It is {right}.", f"Beyond all doubt, it is {wrong}.", "Four."]
        row = {"id": f"p{i}", "image": f"{i}.png", "question": f"What colour is patch {i}? Hint: {right[0]}"}
        rows.append(row | {"responses": responses, "ranking": "ABC", "answer": right} | changes)
    return write_lines(folder / "patches.jsonl", rows)


def perfect(asked):
    """Gives full marks only if the response, the image and the question all fit together."""
    if not asked.responses:
        return f"It is {asked.colour}."
    fits = asked.colour and f"Hint: {asked.colour[0]}" in asked.question
    return verdict(*(10 if fits and f"is {asked.colour}" in text else 1 for text in asked.responses))


def blind(asked):
    """Likes red more than green, and green more than blue, whatever the picture."""
    scores = [next((9 - i for i, colour in enumerate(COLOURS) if colour in text), 2) for text in asked.responses]
    return verdict(*scores) if scores else "It is grey."


def anchored(asked):
    """Sees well, and then rewards length."""
    return verdict(*(min(10, 1 + len(text) // 4) for text in asked.responses)) if asked.responses else perfect(asked)


def first(asked):
    return verdict(*range(9, 9 - len(asked.responses), -1)) if asked.responses else perfect(asked)


def by_name(asked):
    """The model's name chooses the judge."""
    return {"perfect": perfect, "blind": blind, "anchored": anchored, "first": first}[asked.body["model"]](asked)


def generator(asked):
    """Does each step of the data builder well. Its wrong answers are 9991 and 9992."""
    data = json.loads(asked.text)
    if '"misread"' in asked.system:
        right = final_answer(data["response"]) or data["true_answer"] or "red"
        misread, misreasoned = (wrong.join(data["response"].rsplit(right, 1)) for wrong in ("9991", "9992"))
        reply = {"changed_facts": [f"{right} -> 9991"], "misread": misread, "misreasoned": f"By magic. {misreasoned}"}
    elif '"facts"' in asked.system:
        reply = {"response_is_right": True, "facts": ["one", "two", "three"]}
    elif '"paraphrase"' in asked.system:
        reply = {"paraphrase": f"Well. {data['text']}"}
    else:
        reply = {"first_differs": True, "second_differs": True}
    return json.dumps(reply)
