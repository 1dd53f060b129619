"""Scores a model's work by tests that it can neither see nor cheat.

Each run of the tests has a container of its own, over a copy of the model's files. Only that container ever holds the
tests and the reward. It shares the model's network, so as to reach its servers, and none of its processes.

1. The tests' reward stands, unless it is above 0 and the model's files also pass a decoy. That scores 0.
2. If they give none, they run again, and at the same time on the untouched task, so that both meet the same load.
3. If only the untouched task gets a reward, the model has broken the tests, and scores 0.
4. If neither does, the fault is not the model's, and the episode is masked.
"""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import orjson

from broker.episodes import MIB, TEST_OUTPUT, Kind, Verdict
from broker.sandbox.container.inside import HOSTS_ERRORS
from broker.sandbox.container.sandbox import File, Sandbox
from broker.sandbox.output import Output, as_text
from broker.sources.reward import Reward
from broker.sources.terminal.decoy import decoy_for
from broker.sources.terminal.terminal import REWARDS, TESTS, Work, why_unfinished

T = TypeVar("T")

MOST_RUNS = 4
"""One after another, for one verdict."""
PLAIN_SCORE = "reward"

_JSON = f"{REWARDS}/reward.json"
TEXT_REWARD = f"{REWARDS}/reward.txt"
_KEPT_BYTES = 2000
_LONGEST_REWARD = MIB
_WATCH_SECONDS = 0.25
_BROKEN = "[The tests gave no reward twice, and do give one on the untouched task.]"
_RIGGED = "[The same files passed tests that cannot be passed, so the reward does not count.]"

Untouched = Callable[[], contextlib.AbstractAsyncContextManager[Work]]


@dataclass(frozen=True)
class Tests:
    files: Sequence[File]
    """Below /tests."""
    timeout: float
    reward: Reward = field(default_factory=Reward)
    user: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    has_network: bool = True
    entry: str = f"{TESTS}/test.sh"
    expected: str | None = None
    """If given, they write an answer in place of a reward, and that earns 1 if it has these words."""


class _Run(NamedTuple):
    reward_files: dict[str, bytes]
    output: str


async def grade(work: Work, untouched: Untouched, tests: Tests) -> Verdict:
    """Raises only for the host's failures."""

    async def on_untouched(tests: Tests) -> _Run:
        async with untouched() as fresh:
            return await _run(fresh, tests)

    run = await _run(work, tests)
    verdict = await _verdict(run, tests)
    if verdict.failure:
        run, control = await _both(_run(work, tests), on_untouched(tests))
        verdict = await _verdict(run, tests)
        if verdict.failure:
            return _without_reward(run, control, await _verdict(control, tests))
    if verdict.reward > 0 and tests.expected is None:
        scripts = b"\n".join(file.content for file in tests.files if isinstance(file.content, bytes))
        decoy = replace(tests, files=decoy_for(as_text(scripts), tests.entry))
        if (await _run(work, decoy)).reward_files and not (await on_untouched(decoy)).reward_files:
            return _with_output(zero_like(verdict), run.output, _RIGGED)
    return _with_output(verdict, run.output)


def zero_like(verdict: Verdict) -> Verdict:
    return Verdict(0.0, dict.fromkeys(verdict.components, 0.0), dict.fromkeys(verdict.scores, 0.0))


def _without_reward(run: _Run, control: _Run, for_nothing: Verdict) -> Verdict:
    if for_nothing.failure:
        reason = f"even on the untouched task, {for_nothing.failure.reason} They ended with: {control.output[-500:]}"
        return _with_output(Verdict.masked(Kind.SCORING_FAILED, reason), run.output)
    # Where doing nothing costs something, breaking the tests must be no way out.
    return _with_output(for_nothing if for_nothing.reward < 0 else zero_like(for_nothing), run.output, _BROKEN)


def _with_output(verdict: Verdict, *lines: str) -> Verdict:
    return replace(verdict, extra=orjson.dumps({TEST_OUTPUT: "\n".join(filter(None, lines))}))


async def _run(work: Work, tests: Tests) -> _Run:
    machine = work.machine
    network = work.servers if work.servers and tests.has_network == machine.has_network else tests.has_network
    with contextlib.closing(Output(_KEPT_BYTES)) as output:
        async with await machine.engine.start(machine.image, machine.limits, network=network, empty=[REWARDS]) as box:
            await box.put(tests.files)
            running = box.spawn(["bash", "-c", tests.entry], output.writing, user=tests.user, variables=tests.variables)
            try:
                async with asyncio.timeout(tests.timeout), running as job:
                    files, ending = await _reward_files(box, await box.status_of(job))
            except OSError as error:
                files, ending = {}, why_unfinished(error, tests.timeout)
            box.raise_if_lost()
            limit = box.take_limit_passed()
        lines = [as_text(output.end()).rstrip(), limit and f"[A process was killed at {limit}.]", ending]
    return _Run(files, "\n".join(filter(None, lines)))


async def _reward_files(box: Sandbox, status: int) -> tuple[dict[str, bytes], str]:
    """Or why there are none. The tests must have the last word, since they may have run a program of the model's."""
    if status < 0:
        return {}, f"[test.sh was killed by signal {-status}.]"
    files = await _read_rewards(box)
    if files and not box.is_idle():
        await box.put([File(path, None) for path in files])
        await asyncio.sleep(_WATCH_SECONDS)
        if await _read_rewards(box):
            return {}, "[A reward was written after test.sh had ended.]"
    return files, ""


async def _read_rewards(box: Sandbox) -> dict[str, bytes]:
    found = {}
    for path in (_JSON, TEXT_REWARD):
        try:
            found[path] = (await box.read(path))[:_LONGEST_REWARD]
        except OSError as error:
            if error.errno in HOSTS_ERRORS:
                raise
    return found


async def _verdict(run: _Run, tests: Tests) -> Verdict:
    files = dict(run.reward_files)
    if _JSON in files and await asyncio.to_thread(_name_only_the_text_file, tests.files):
        del files[_JSON]
    if not files:
        return Verdict.masked(Kind.SCORING_FAILED, f"the tests wrote no reward in {REWARDS}.")
    if tests.expected is not None:
        return Verdict(float(as_text(files.get(TEXT_REWARD, b"")).split() == tests.expected.split()))
    try:
        scores = json.loads(files[_JSON]) if _JSON in files else float(files[TEXT_REWARD].decode("utf-8-sig"))
    except (ValueError, RecursionError):
        path, content = next(iter(files.items()))
        return Verdict.masked(Kind.SCORING_FAILED, f"the tests wrote {as_text(content)!r:.80} in {path}.")
    named = scores if isinstance(scores, dict) else {PLAIN_SCORE: scores}
    takes_the_plain_score = PLAIN_SCORE in named and not tests.reward.weights
    return (Reward({PLAIN_SCORE: 1.0}) if takes_the_plain_score else tests.reward).verdict(named)


def _name_only_the_text_file(files: Sequence[File]) -> bool:
    """A reward.json, which would come first, is then not theirs."""
    contents = (each.content.read_bytes() if isinstance(each.content, Path) else each.content for each in files)
    named = {name for content in contents for name in (b"reward.txt", b"reward.json") if name in (content or b"")}
    return named == {b"reward.txt"}


async def _both(first: Awaitable[T], second: Awaitable[T]) -> tuple[T, T]:
    """Neither outlives the call."""
    tasks = asyncio.ensure_future(first), asyncio.ensure_future(second)
    try:
        return await asyncio.gather(tasks[0], tasks[1])
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
