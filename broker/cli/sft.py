"""`episode-broker sft`: the good rollouts as chat data on standard output, and an account of them on standard error."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from broker.console.options import Options, Positive, option, read_options
from broker.console.text import counted, printable
from broker.curation.rollouts import read_rollouts
from broker.curation.selection import Selection
from broker.episodes import EVERY_SPLIT, HELD_OUT, BrokerError


class SftOptions(Options):
    min_reward: float | None = option(None, "R", "keep the rollouts that were scored at least this")
    best: Positive | None = option(None, "N", "keep at most the best N of each task")


def run(arguments: argparse.Namespace) -> None:
    options = read_options(SftOptions, arguments)
    if options.min_reward is None:
        raise BrokerError("say which rollouts are good, as in --min-reward 1.")
    try:
        with tempfile.TemporaryFile() as spool:
            selection = Selection(read_rollouts(Path(arguments.rollouts)), options.min_reward, options.best, spool)
            if not selection.examples:
                raise BrokerError(f"no rollout of {arguments.rollouts} is left. {_causes(selection) or 'It has none.'}")
            sys.stdout.buffer.writelines(selection.lines())
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BrokerError(f"cannot write the chats: {error.strerror}. Check the output's disk, and TMPDIR's.") from None
    for line in _account(selection):
        print(printable(line), file=sys.stderr)


def _account(selection: Selection) -> Iterator[str]:
    tasks = {example.task for example in selection.examples}
    kept = f"Kept {counted(len(selection.examples), 'rollout')} of {counted(len(tasks), 'task')}."
    yield f"{kept} {_causes(selection)}".strip()
    for split, count in Counter(example.split for example in selection.examples).items():
        if split.lower() in HELD_OUT:
            yield f'warning: {count:,} of them are from "{split}", which is held out. Training on it flatters a model.'
        elif split in (EVERY_SPLIT, ""):
            yield f"warning: {count:,} of them do not tell whether their tasks are held out. Check that none is."


def _causes(selection: Selection) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in selection.left_out.most_common())
    return causes and f"Left out: {causes}."
