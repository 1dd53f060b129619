"""`python -m broker.monitor.explorer.process FOLDER`: follows that journal, and answers until its input ends."""

import contextlib
import gc
import json
import select
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from broker.console.text import printable
from broker.episodes import BrokerError
from broker.journal.damage import noting_damage
from broker.journal.index import Index
from broker.journal.store import Store
from broker.monitor.explorer import EPISODES, REWARDS, TRANSCRIPT, Answer, Question
from broker.monitor.explorer.episodes import episodes_page
from broker.monitor.explorer.filters import Filters, Refused
from broker.monitor.explorer.markup import Page, element
from broker.monitor.explorer.rewards import no_rewards, rewards_of
from broker.monitor.explorer.tasks import tasks_page
from broker.monitor.explorer.transcript import transcript_page

_FOLLOW_INTERVAL = 5.0


def main() -> None:
    folder = Path(sys.argv[1])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a broker that has gone needs no traceback
    gc.set_threshold(50_000)  # or each question would walk the index again and again
    index = Index()
    while True:
        with contextlib.suppress(BrokerError), contextlib.closing(Store(folder)) as store:  # whoever asks is told
            index.catch_up(store, lambda: not _is_asked(0))
        if not _is_asked(_FOLLOW_INTERVAL):
            continue
        line = sys.stdin.buffer.readline()
        if not line.endswith(b"\n"):
            return
        question = Question(*json.loads(line))
        try:
            with _opened(folder) as store:
                found = answer(question, index, store)
        except BrokerError as error:
            found = unreadable(question, error)
        print(json.dumps(found), flush=True)


def answer(question: Question, index: Index, store: Store) -> Answer:
    if question.path == TRANSCRIPT:
        return transcript_page(store, question.query.get("id", "")).answer()
    index.catch_up(store)
    if question.path == REWARDS:
        return rewards_of(index, question.query.get("bundle", ""))
    try:
        filters = Filters(question, index)
    except Refused as refused:
        return refused.page.answer()
    return (episodes_page if question.path == EPISODES else tasks_page)(filters, index, store).answer()


def unreadable(question: Question, error: BrokerError) -> Answer:
    cause = printable(str(error))
    if question.path == REWARDS:
        return no_rewards(cause)
    return Page(503, "The journal cannot be read", [element("p", cause)], question.query.get("bundle", "")).answer()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[Store]:
    with noting_damage(folder), contextlib.closing(Store(folder)) as store:
        yield store


def _is_asked(timeout: float) -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], timeout)
    return bool(readable)


if __name__ == "__main__":
    main()
