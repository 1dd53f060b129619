"""Whole episodes of the ledger, against the design that the broker replaces."""

import json
import shutil
from functools import partial

from bench.contenders import SHORT_POLL, poll_every
from bench.family import measure_whole
from bench.ledger import LEDGER, command_of, play_task
from bench.load import together
from bench.servers import new_interpreter
from tests.stack import gym_session

AT_ONCE = 32


def for_the_peer(image, folder):
    """A copy of the ledger whose environment is a new interpreter."""
    copy = shutil.copytree(LEDGER, folder / LEDGER.name, ignore=shutil.ignore_patterns("envs"))
    files = {
        ".agentenv/config.toml": new_interpreter.CONFIG,
        "envs/ledger/env.toml": f'type = "{new_interpreter.InterpreterEnv.type}"',
        "command.json": json.dumps(command_of(image, folder / "bytecode")),
    }
    for name, text in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(text)
    shutil.copy(new_interpreter.__file__, copy)
    return copy


async def at_once(contender, count):
    async with gym_session() as session:
        return await together(play_task(session, contender, number) for number in range(count))


def test_ledger(trial, benchmark, arena, ledger_image):
    async def warmed_up(start, *arguments, **options):
        contender = await start(AT_ONCE, *arguments, **options)
        await at_once(contender, 4)
        return contender

    stock = for_the_peer(ledger_image, arena.stack.folder / "stock")
    polling = for_the_peer(ledger_image, arena.stack.folder / "polling")
    poll_every(SHORT_POLL["at_once"], polling)
    entrants = trial.start(
        forwarder=partial(warmed_up, arena.bundle_forwarder, stock),
        short_poll=partial(warmed_up, arena.bundle_forwarder, polling),
        fork=partial(warmed_up, arena.ours, "--sandbox=fork", source=str(LEDGER)),
    )
    count = trial.size(AT_ONCE, 2)
    trial.compare(benchmark, entrants, lambda contender: measure_whole(contender.meter, at_once(contender, count)))
