"""A call to a model, its reply, and what a model must offer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from pj.images import ImageSource
from pj.messages import Messages
from pj.reward import parse_scores
from pj.sampling import Sampling


@dataclass(frozen=True)
class Call:
    messages: Messages
    images: tuple[ImageSource, ...] = ()
    seed: int = 0
    open_thinking: bool = True  # for a judge that was trained so. Any other model gets its template's own prompt
    where: str = ""  # the row that it is about


@dataclass(frozen=True)
class Reply:
    text: str = ""
    complete: bool = False  # it wasn't cut off, and it closed any thinking that the prompt had opened
    error: str | None = None  # why there is no text
    failed: bool = False  # the error is the server's, not the row's, so a rerun may mend it
    refused: tuple[str, ...] = ()  # sampling settings that the server wouldn't take
    tokens: tuple[int, ...] = (0, 0)  # of the prompt and of the reply, where they are known
    key: str = ""  # of its call. Calls that are alike share one reply

    @property
    def conclusion(self) -> str | None:
        """What follows the thinking. A model may also show none."""
        if "</think>" in self.text:
            return self.text.rpartition("</think>")[2]
        return self.text if self.complete and "<think>" not in self.text else None

    def scores(self, responses: int) -> list[int] | None:
        if self.conclusion is None or self.text.count("</think>") > 1:
            return None
        return parse_scores(f"</think>{self.conclusion}", responses)


class Model(Protocol):
    identity: str  # changes with anything about the model that could change a reply

    @property
    def ranks_per_engine(self) -> int:
        """So many neighbouring ranks must be given the same calls."""

    def complete(self, calls: dict[str, Call], sampling: Sampling) -> Iterator[Reply]:
        """Each call's reply, marked with its key, as they arrive. Every rank must call this."""

    def release(self) -> None:
        """Give back the memory that it holds, until it is next asked."""
