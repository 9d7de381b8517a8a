"""Early exits: a signal stops all ranks at a point where the run can be saved, and an error on one rank ends all.

A rank that is blocked in a collective can't react, so each has a thread that polls the launcher's key-value store.
"""

import json
import math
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
from functools import partial
from typing import NoReturn

import torch.distributed as dist

from pj.runtime import ranks
from pj.runtime.devices import timed
from pj.runtime.errors import StopAndSave, UserError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
POLL_SECONDS = 0.2
MAX_SILENT_SECONDS = 600  # after this, a rank or the launcher is presumed dead


class Stopped(Exception):
    """A signal has asked the run to stop."""


@dataclass
class _State:
    signal: int = 0  # the signal that any rank has received, or 0
    first_ctrl_c: float | None = None
    deferred: bool = False  # there is work to save, so the main thread does the stopping


_state = _State()


def stop_requested() -> bool:
    return bool(_state.signal)


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Hold a signal back until an `interruptible` block. Without this, a signal ends the run at once."""
    _state.deferred = True
    yield
    _state.deferred = False


@contextmanager
def interruptible() -> Iterator[None]:
    """Marks work that is safe to redo. If any rank has received a signal, the block raises Stopped on all ranks.

    StopAndSave on one rank is raised on all of them too, so that the run can be saved. That rank skips the rest of
    the block, so the block must not make a collective call after it calls a config's function.
    """
    failure = None
    try:
        with suppress(Stopped):
            yield
    except StopAndSave as error:
        failure = str(error)
    with timed("idle"):  # ranks wait here for the one with the longest sample
        numbers, failures = zip(*ranks.all_gather([(_state.signal, failure)]), strict=True)
    if any(numbers):
        _state.signal = max(numbers)
        raise Stopped
    if any(failures):
        raise StopAndSave(next(filter(None, failures)))


@contextmanager
def watch() -> Iterator[None]:
    watchdog = _Watchdog()
    try:
        yield
    except Stopped:
        watchdog.barrier("saved")
        watchdog.exit_all(*_signal_exit())
    except (Exception, SystemExit) as error:
        if watchdog.size == 1:
            watchdog.close()
            raise
        if isinstance(error, UserError):
            watchdog.exit_all(2, f"error: {error}")
        watchdog.exit_all(1, f"rank {watchdog.rank} failed:\n{traceback.format_exc().rstrip()}")
    watchdog.close()


def _catch_signals() -> int:
    """A pipe that gets each signal's number at once. A handler would wait while the main thread is in a collective."""

    def on_signal(number: int, frame: object) -> None:
        _state.signal = _state.signal or number

    def undo() -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in previous.items():
            signal.signal(number, handler)
        unblock()

    reader, writer = os.pipe()
    for end in (reader, writer):
        os.set_blocking(end, False)
    signal.set_wakeup_fd(writer)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    previous = {n: signal.signal(n, on_signal) for n in STOP_SIGNALS if not (n == signal.SIGHUP and under_nohup)}
    # Processes that a reward function forks must stay killable from the start, without stopping the run.
    block, unblock = (
        partial(signal.pthread_sigmask, how, STOP_SIGNALS) for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=undo)
    return reader


def _read_signals(pipe: int) -> None:
    with suppress(BlockingIOError):
        for number in filter(STOP_SIGNALS.__contains__, os.read(pipe, 4096)):
            _state.signal = _state.signal or number
            # A second Ctrl-C (which torchrun forwards as SIGTERM), as opposed to one signal delivered twice.
            if _state.first_ctrl_c and time.monotonic() - _state.first_ctrl_c > 1:
                _state.deferred = False
            if number == signal.SIGINT:
                _state.first_ctrl_c = _state.first_ctrl_c or time.monotonic()


class _Watchdog:
    """The polling thread. It uses no collective, since vLLM destroys the process group when its engine is dropped."""

    def __init__(self) -> None:
        assert dist.group.WORLD is not None
        self.rank = ranks.rank()
        self.size = ranks.world_size()
        self.node = ranks.node()
        # A separate connection, since NCCL's can be busy for long; a unique prefix, since torchrun may restart us.
        self.store = dist.PrefixStore(
            ranks.all_gather([uuid.uuid4().hex])[0], dist.group.WORLD.get_group_store().clone()
        )
        self.store.set_timeout(timedelta(seconds=MAX_SILENT_SECONDS))
        self.signals = _catch_signals()
        self.closed = threading.Event()
        self.ending = threading.Lock()
        self.thread = threading.Thread(target=self._poll, daemon=True)
        self.thread.start()

    def barrier(self, key: str, seconds: float = math.inf) -> None:
        """Wait for all ranks through the store, for at most `seconds`."""
        with suppress(dist.DistError):
            deadline = time.monotonic() + seconds
            arrived = self.store.add(key, 1)
            while arrived < self.size and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
                arrived = self.store.add(key, 0)

    def close(self) -> None:
        self.barrier("finished")
        self.closed.set()
        self.thread.join()
        self.barrier("retired", seconds=5)  # the store may live in rank 0's process

    def exit_all(self, status: int, message: str) -> NoReturn:
        """Exit on every rank. The first message wins, as later ones are its consequences. Each node prints it once."""
        self.ending.acquire()  # never released: the other thread has nothing left to do
        is_first_on_node = True
        with suppress(dist.DistError):
            status, message = json.loads(self.store.compare_set("ending", "", json.dumps([status, message])))
            is_first_on_node = self.store.add(f"told/{self.node}", 1) == 1
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            if is_first_on_node:
                print(message, file=sys.stderr, flush=True)
        self.barrier("informed", seconds=5)  # the store disappears when the first node exits
        os._exit(status)  # an ordinary exit would wait for the collectives under way

    def _poll(self) -> None:
        store = self.store
        neighbour = (self.rank + 1) % self.size
        heartbeats = 0
        silent_polls = 0
        announced = False
        try:
            while not self.closed.wait(POLL_SECONDS):
                _read_signals(self.signals)
                if store.check(["ending"]):
                    self.exit_all(*json.loads(store.get("ending")))
                if _state.signal:
                    store.set("signal", str(_state.signal))
                elif store.check(["signal"]):
                    _state.signal = int(store.get("signal"))
                if _state.signal and not _state.deferred:
                    self.exit_all(*_signal_exit())
                if _state.signal and not announced:
                    ranks.print0("stopping as soon as the run can be saved; Ctrl-C again to stop without saving")
                    announced = True

                # A killed rank reports nothing, and NCCL on another node could wait for it until the time-out.
                store.add(f"beats/{self.rank}", 1)
                earlier = heartbeats
                heartbeats = store.add(f"beats/{neighbour}", 0)
                silent_polls = silent_polls + 1 if heartbeats == earlier else 0
                if silent_polls * POLL_SECONDS > MAX_SILENT_SECONDS:
                    self.exit_all(1, f"rank {neighbour} has been silent for {MAX_SILENT_SECONDS} seconds")
        except dist.DistError:
            self.exit_all(1, f"rank {self.rank} has lost its launcher, and exits")


def _signal_exit() -> tuple[int, str]:
    return 128 + _state.signal, f"stopped by {signal.Signals(_state.signal).name}: run the same command to resume"
