"""Make only the calls whose replies aren't saved yet, shared among the ranks."""

import sys
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from pj import ranks
from pj.errors import UnusableRow
from pj.inference.calls import Call, Model, Reply
from pj.inference.saved_replies import SavedReplies, key_of
from pj.sampling import Sampling


def ask(model: Model, calls: Sequence[Call], sampling: Sampling, saved: SavedReplies, task: str) -> Iterator[Reply]:
    """A reply per call, in order. Every rank must ask the same. Progress is shown if the task has a name."""
    keys, replies = [], {}
    for number, call in enumerate(calls):
        try:
            keys.append(key_of(model, call, sampling))
        except UnusableRow as reason:  # its image can't be read
            keys.append(str(number))
            replies[keys[-1]] = Reply(error=str(reason))
    replies |= {reply.key: reply for reply in saved.find(keys)}
    missing = list({key: call for key, call in zip(keys, calls, strict=True) if key not in replies}.items())
    engine, rank_in_engine = divmod(ranks.rank(), model.ranks_per_engine)
    mine = dict(missing[engine :: ranks.world_size() // model.ranks_per_engine])

    arrived, delivered = [], 0
    with _progress(task, saved=sum(not reply.error for reply in replies.values()), to_do=len(mine)) as progress:
        for reply in model.complete(mine, sampling) if missing else ():
            if rank_in_engine == 0:
                saved.add(reply)
                arrived.append(reply)
            replies[reply.key] = reply
            progress.update()
            while ranks.world_size() == 1 and delivered < len(keys) and keys[delivered] in replies:
                yield replies[keys[delivered]]  # a lone process needn't wait for the rest
                delivered += 1
    replies |= {reply.key: reply for reply in ranks.gather(arrived)}
    yield from (replies[key] for key in keys[delivered:])


def _progress(task: str, saved: int, to_do: int) -> tqdm:
    label = task + (f", {saved} saved" if saved else "") + (", rank 0's share" if ranks.world_size() > 1 else "")
    seconds = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    return tqdm(desc=label, total=to_do, unit="call", mininterval=seconds, disable=not (task and ranks.is_main()))
