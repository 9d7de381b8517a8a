"""How a run ends early: a signal stops every rank where the run can be saved, and one rank's error ends them all.

A rank that waits in a collective hears nothing, so each has a thread that watches the launcher's key-value store.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from pj import ranks
from pj.errors import UserError

POLL_SECONDS = 0.2
MAX_SILENT_SECONDS = 600  # then a rank, or the launcher, is taken for dead


class Stopped(Exception):
    """A signal has asked the run to stop."""


@dataclass
class _State:
    signal: int = 0  # which one some rank has received
    first_ctrl_c: float | None = None
    deferred: bool = False  # there is work to save, so the main thread does the stopping


_state = _State()


def stop_requested() -> bool:
    return bool(_state.signal)


@contextmanager
def deferring_stops() -> Iterator[None]:
    """Inside, a signal takes effect only in an `interruptible` block. Outside, it ends the run at once."""
    _state.deferred = True
    yield
    _state.deferred = False


@contextmanager
def interruptible() -> Iterator[None]:
    """Work that can be done again. It may raise Stopped on any rank, and is then left with Stopped on all."""
    with suppress(Stopped):
        yield
    if number := max(ranks.gather([_state.signal])):
        _state.signal = number
        raise Stopped


@contextmanager
def watch() -> Iterator[None]:
    assert dist.group.WORLD is not None
    # A connection of our own, since NCCL's can be busy for long; and keys of our own, since torchrun may restart us.
    store = dist.PrefixStore(ranks.gather([uuid.uuid4().hex])[0], dist.group.WORLD.get_group_store().clone())
    store.set_timeout(timedelta(seconds=MAX_SILENT_SECONDS))
    _handle_signals()
    done = threading.Event()
    watcher = threading.Thread(target=_keep_watch, args=(store, done), daemon=True)
    watcher.start()
    try:
        yield
        ranks.barrier()
    except Stopped:
        ranks.barrier()
        _end_all(store, *_stop_notice())
    except (Exception, SystemExit) as error:
        if ranks.world_size() == 1:
            raise
        if isinstance(error, UserError):
            _end_all(store, 2, f"error: {error}")
        _end_all(store, 1, f"rank {ranks.rank()} failed:\n{traceback.format_exc().rstrip()}")
    done.set()
    watcher.join()
    ranks.barrier()  # the store may live in rank 0's process, which must not leave while others still watch it


def _handle_signals() -> None:
    def on_signal(number: int, frame: object) -> None:
        _state.signal = _state.signal or number
        if number == signal.SIGINT:
            _state.first_ctrl_c = _state.first_ctrl_c or time.monotonic()
            if time.monotonic() - _state.first_ctrl_c > 1:  # pressed again, not merely delivered twice
                _state.deferred = False

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, on_signal) for number in numbers}
    # Processes that a reward function forks must still die when it terminates them.
    os.register_at_fork(after_in_child=lambda: [signal.signal(*entry) for entry in previous.items()])


def _keep_watch(store: dist.Store, done: threading.Event) -> None:
    neighbour, beats, silent_polls, announced = (ranks.rank() + 1) % ranks.world_size(), 0, 0, False
    try:
        while not done.wait(POLL_SECONDS):
            if store.check(["ending"]):
                _end_all(store, *json.loads(store.get("ending")))
            if _state.signal:
                store.set("signal", str(_state.signal))
            elif store.check(["signal"]):
                _state.signal = int(store.get("signal"))
            if _state.signal and not _state.deferred:
                _end_all(store, *_stop_notice())
            if _state.signal and not announced:
                ranks.say("stopping as soon as the run can be saved; Ctrl-C again to stop without saving")
                announced = True

            # A killed rank reports nothing, and NCCL on another node could wait for it until the time-out.
            store.add(f"beats/{ranks.rank()}", 1)
            earlier, beats = beats, store.add(f"beats/{neighbour}", 0)
            silent_polls = silent_polls + 1 if beats == earlier else 0
            if silent_polls * POLL_SECONDS > MAX_SILENT_SECONDS:
                _end_all(store, 1, f"rank {neighbour} has been silent for {MAX_SILENT_SECONDS} seconds")
    except dist.DistError:
        _exit(1, f"rank {ranks.rank()} has lost its launcher, and ends")


def _stop_notice() -> tuple[int, str]:
    return 128 + _state.signal, f"stopped by {signal.Signals(_state.signal).name}: run the same command to go on"


_ending = threading.Lock()


def _end_all(store: dist.Store, status: int, message: str) -> NoReturn:
    """The first reason given wins, as later ones are its consequences. Each node prints it once."""
    _ending.acquire()  # never released: the other thread has nothing left to do
    with suppress(dist.DistError):
        status, message = json.loads(store.compare_set("ending", "", json.dumps([status, message])))
        if store.add(f"told/{ranks.node()}", 1) == 1:
            _tell(message)
        message = ""
        store.add("informed", 1)
        deadline = time.monotonic() + 5  # the store goes with the first node, so wait until the others have read it
        while store.add("informed", 0) < ranks.world_size() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
    _exit(status, message)


def _tell(message: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        print(message, file=sys.stderr, end="\n" if message else "", flush=True)


def _exit(status: int, message: str) -> NoReturn:
    _tell(message)
    os._exit(status)  # an ordinary exit would wait for the collectives under way
