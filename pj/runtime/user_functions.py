"""Call the functions that a config defines, and turn whatever goes wrong in one into a message that names it."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

from pj.runtime.errors import FunctionError, excerpt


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
    with _blaming("reward", reward, f"on {case.where}", remedy):
        result = reward(completion, target, **extras)
        if isinstance(result, Mapping):
            parts = {str(name): _finite(value, f" for {name!r}") for name, value in result.items()}
            return math.fsum(parts.values()), parts
        return _finite(result), {}


def lr_factor(lr_schedule: Callable[[int, int], float], step: int, steps: int) -> float:
    with _blaming("lr_schedule", lr_schedule, f"for step {step} of {steps}", "It must return a number, 0 or more"):
        factor = _finite(lr_schedule(step, steps))
        if factor < 0:
            raise ValueError(f"it returned {factor}")
        return factor


def checked(key: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `advantages` or `policy_loss`, which must return a finite tensor of their first argument's shape."""
    from torch import Tensor, autograd

    def require_finite(values: Tensor, what: str) -> None:
        others = values[~values.isfinite()]
        if len(others):
            raise ValueError(f"{what} {others[0].item()}")

    @wraps(function)  # which keeps the names of its parameters
    def call(*arguments: Any, **extras: Tensor) -> Tensor:
        first = arguments[0]
        inputs = f"on rewards of {first.tolist()}" if key == "advantages" else f"on a sample of {len(first)} tokens"
        with _blaming(key, function, inputs, f"It must return a finite tensor of shape {list(first.shape)}"):
            # Copies, so that it may work in place.
            copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
            result = function(*copies, **{name: value.clone() for name, value in extras.items()})
            if not isinstance(result, Tensor):
                raise TypeError(f"it returned a {type(result).__name__}")
            if result.shape != first.shape:
                raise ValueError(f"it returned the shape {list(result.shape)}")
            if first.isfinite().all():  # else the fault is the model's
                require_finite(result, "it returned")
                if first.requires_grad and result.requires_grad:
                    [gradient] = autograd.grad(result.sum(), first, retain_graph=True, materialize_grads=True)
                    require_finite(gradient, "its gradient is")
            return result.to(first)

    return call


def _finite(value: Any, what: str = "") -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"it returned {value!r:.100}{what}")
    return number


@contextmanager
def _blaming(key: str, function: Callable[..., Any], inputs: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        own = [frame for frame in frames if frame.filename == frames[0].filename]  # and not a library's that it called
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        name = "" if name_of(function) in (key, "partial", "<lambda>") else f" {name_of(function)}"
        resume = "go on from the last checkpoint" if key == "policy_loss" else "resume"
        raise FunctionError(
            key,
            f"the {key} function{name} failed {inputs}: {error!r}{place}. {remedy}. "
            f"Fix it, and run the same command to {resume}",
        ) from None
