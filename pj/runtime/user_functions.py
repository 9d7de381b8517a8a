"""Call the functions that a config defines, and check the shape and the finiteness of their results."""

import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

from pj.runtime import ranks
from pj.runtime.errors import FunctionError, excerpt

if TYPE_CHECKING:
    from torch import Tensor

MAX_VALUE = 1e15  # so that its square is finite in fp32


class _WrongResult(Exception):
    """A function has returned the wrong type or shape, or a value that isn't finite."""


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def parameters_of(function: object) -> list[str]:
    try:
        return list(inspect.signature(function).parameters) if callable(function) else []
    except ValueError:  # a compiled function may have no signature
        return []


def takes(function: object, parameter: str) -> bool:
    return parameter in parameters_of(function)


def call_reward(
    reward: Callable[..., Any], completion: str, target: str, case: Any, tokens: list[int]
) -> tuple[float, dict[str, float]]:
    """Call a reward function, and return its total and any named parts."""
    extras = {name: value for name, value in {"case": case, "tokens": [*tokens]}.items() if takes(reward, name)}
    remedy = (
        "It must return a finite number, or a dict of them, for any text. "
        f"The target was {target!r} and the completion {excerpt(completion)!r}"
    )
    with _blaming("reward", f"on {case.where}", remedy):
        result = reward(completion, target, **extras)
        if isinstance(result, Mapping):
            parts = {str(name): _finite(value, f" for {name!r}") for name, value in result.items()}
            return math.fsum(parts.values()), parts
        return _finite(result), {}


def lr_factor(lr_schedule: Callable[[int, int], float], step: int, steps: int) -> float:
    with _blaming("lr_schedule", f"for step {step} of {steps}", "It must return a number, 0 or more"):
        factor = _finite(lr_schedule(step, steps))
        if factor < 0:
            raise _WrongResult(f"it returned {factor}")
        return factor


def checked_advantages(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `advantages`, which must return a finite tensor of the rewards' shape."""

    @wraps(function)  # which keeps the names of its parameters
    def call(rewards: "Tensor", **extras: "Tensor") -> "Tensor":
        with _blaming("advantages", f"on rewards of {rewards.tolist()}", _remedy(rewards)):
            # Copies, so that it may work in place.
            result = function(rewards.clone(), **{name: value.clone() for name, value in extras.items()})
            _require_shape(result, rewards)
            for value in result.tolist():
                _finite(value)
            return result.to(rewards)

    return call


class CheckedLoss:
    """Wraps `policy_loss`. Its values stay on the device until an update ends, so that the GPU needn't wait."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.sums: dict[str, list[Tensor]] = defaultdict(list)  # one that isn't finite has such a term
        self.has_advantage = False
        self.has_gradient = False

    def __call__(self, logprobs: "Tensor", old_logprobs: "Tensor", advantage: float) -> "Tensor":
        own = logprobs.clone()  # copies, so that it may work in place
        if own.requires_grad:
            own.register_hook(lambda gradient: self.sums["gradient"].append(gradient.abs().sum()))
        with _blaming("policy_loss", f"on a sample of {len(logprobs)} tokens", _remedy(logprobs)):
            result = self.function(own, old_logprobs.clone(), advantage)
            _require_shape(result, logprobs)
        self.sums["logprobs"].append(logprobs.detach().sum())
        self.sums["result"].append(result.detach().sum().to(logprobs))
        self.has_advantage |= advantage != 0
        return result.to(logprobs) if result.requires_grad else result.to(logprobs) + 0 * logprobs  # keeps a graph

    def check_update(self) -> None:
        """Call this on every rank, after an update's backward passes and before its optimizer step."""
        totals = {name: float(sum(self.sums[name])) for name in ("logprobs", "result", "gradient")}
        self.sums.clear()
        with _blaming("policy_loss", "in an update", "It must return finite losses, made from logprobs"):
            if math.isfinite(totals["logprobs"]):  # else the fault is the model's
                _finite(totals["result"], limit=math.inf)
                if not math.isfinite(totals["gradient"]):
                    raise _WrongResult(f"its gradient is {totals['gradient']}")
            if not self.has_gradient:
                self.has_gradient = any(ranks.all_gather([totals["gradient"] != 0]))
                if not self.has_gradient and any(ranks.all_gather([self.has_advantage])):
                    raise _WrongResult("it has no gradient")


def _remedy(like: "Tensor") -> str:
    return f"It must return a finite tensor of shape {list(like.shape)}"


def _require_shape(result: Any, like: "Tensor") -> None:
    if not isinstance(result, type(like)):
        raise _WrongResult(f"it returned a {type(result).__name__}")
    if result.shape != like.shape:
        raise _WrongResult(f"it returned the shape {list(result.shape)}")


def _finite(value: Any, what: str = "", limit: float = MAX_VALUE) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < limit:
        too_large = f", which is over {limit:.0e}" if math.isfinite(number) else ""
        raise _WrongResult(f"it returned {value!r:.100}{what}{too_large}")
    return number


@contextmanager
def _blaming(key: str, inputs: str, remedy: str) -> Iterator[None]:
    """Raise a FunctionError, which lets the run save first. An exception of the user's own keeps its traceback."""
    failed = f"the {key} function failed {inputs}"
    advice = "Fix it, and run the same command to resume"
    try:
        yield
    except _WrongResult as error:
        raise FunctionError(key, f"{failed}: {error}. {remedy}. {advice}") from None
    except (Exception, SystemExit):
        raise FunctionError(key, f"{failed}. {advice}.\n{traceback.format_exc().rstrip()}") from None
