"""Call the functions that a config defines, and check the shape and the finiteness of their results."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from pj.runtime.errors import StopAndSave, UserError

Function = Callable[..., Any]

MAX_VALUE = 1e15  # so that its square is finite in fp32


def parameters_of(function: object) -> list[str]:
    try:
        return list(inspect.signature(function).parameters) if callable(function) else []
    except ValueError:  # a compiled function may have no signature
        return []


def call(name: str, function: Function, *arguments: Any, **offered: Any) -> Any:
    """Call a function with those of the offered keywords that it names. An exception shows its traceback."""
    keywords = {key: offered[key] for key in parameters_of(function) if key in offered}
    try:
        return function(*arguments, **keywords)
    except (Exception, SystemExit):
        raise StopAndSave(f"{name} failed. Fix it, and run the same command\n{traceback.format_exc()}") from None


def as_finite(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < MAX_VALUE:
        raise StopAndSave(f"{name} returned {value!r:.100}, and must return finite numbers below {MAX_VALUE:.0e}")
    return number


def as_parts(name: str, reward: Any) -> tuple[float, dict[str, float]]:
    """Return a reward's total, and its parts if it is a dict."""
    if not isinstance(reward, Mapping):
        return as_finite(name, reward), {}
    parts = {str(part): as_finite(name, value) for part, value in reward.items()}
    return math.fsum(parts.values()), parts


def as_tensor_like(name: str, result: Any, like: Any) -> Any:
    if not isinstance(result, type(like)) or result.shape != like.shape:
        raise StopAndSave(f"{name} returned {result!r:.100}, and must return a tensor of shape {list(like.shape)}")
    as_finite(name, result.abs().max().item())
    return result.to(like)


def checked_loss(function: Function) -> Function:
    """Wrap a `policy_loss`. It fails on one rank amid the updates, where the run can't be saved."""
    name = "the policy_loss function"

    def check_gradient(gradient: Any) -> None:
        if not gradient.isfinite().all():
            raise UserError(f"{name} has a gradient that is not finite")

    def policy_loss(logprobs: Any, old_logprobs: Any, advantage: float) -> Any:
        copy = logprobs.clone()  # so that it may work in place
        copy.register_hook(check_gradient)
        try:
            losses = as_tensor_like(name, call(name, function, copy, old_logprobs.clone(), advantage), logprobs)
        except StopAndSave as error:
            raise UserError(str(error)) from None
        if advantage and not losses.requires_grad:
            raise UserError(f"{name} returned losses with no gradient: compute them from `logprobs`")
        return losses + 0 * logprobs  # so that a constant still has a graph

    return policy_loss
