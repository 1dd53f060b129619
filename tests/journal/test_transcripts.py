"""`episode-broker episodes EPISODE`: what the model saw, and how it was scored."""

import asyncio
import contextlib
import io
import json
import re
import signal
import sys

import pytest

from broker.cli.rollouts import wanted_by
from broker.client import Client
from broker.episodes import BrokerError
from broker.journal.episodes import list_episodes
from broker.journal.store import OTHER, Store
from broker.monitor.conversation import conversation_of
from broker.wire import broker_pb2 as pb
from tests.counting import row
from tests.journal.filling import Row, journal_of, rows_of
from tests.stack import Rollout, response

ID = "6b339d19300300c4f6dd62bb05bd1098"
LINE = json.dumps({"broker_episode": ID, "reward": 1, "text": "a\u2028b"}, ensure_ascii=False).encode()


async def conversation(stack, broker, episode):
    """Without its heading, its times and what the broker did."""
    code, output = await stack.run("episode-broker", "episodes", f"--broker={broker.address}", episode)
    assert code == 0, output
    return [line[9:] for line in output.partition("\n\n")[2].splitlines() if not line[9:].startswith("broker")]


async def test_a_line_of_rollouts_leads_to_the_conversation_even_after_a_crash(stack, session):
    broker = await stack.broker("--replay")
    rollout = await Rollout(session, await stack.facade(broker), row(2)).seed()
    await rollout.call("increment")
    assert "tool     1" in await conversation(stack, broker, rollout.cookies["episode_broker"][:32])
    await broker.restart()
    await rollout.call("act", {"do": "echo", "text": "one\r\n\x1b[2Jscored   reward 9"})
    await rollout.call("nothing")
    await rollout.call("act", {"do": "verdict", "verdict": {"reward": 0.5, "components": {"b": 0.2, "a": 0.3}}})
    verdict = await rollout.verify(rollout.transcript("It is 1.\nI think."))
    path = stack.folder / "rollouts.jsonl"
    path.write_text(f"{{}}\n{json.dumps(verdict)}\n")

    assert await conversation(stack, broker, f"{path}:2") == [
        "prompt   Count.",
        "model    increment({})",
        "tool     1",
        r'model    act({"do": "echo", "text": "one\r\n\u001b[2Jscored   reward 9"})',
        "tool     one",
        r"         \x1b[2Jscored   reward 9",
        "model    nothing({})",
        "error    There is no tool named 'nothing'.",
        'model    act({"do": "verdict", "verdict": {"reward": 0.5, "components": {"b": 0.2, "a": 0.3}}})',
        "tool     ok",
        "model    It is 1.",
        "         I think.",
        "scored   reward 0.5",
        "         of which a 0.3",
        "         of which b 0.2",
    ]


async def test_a_bundle_has_its_own_cap_and_switch(stack, session):
    config = stack.folder / "broker.toml"
    source = 'source = "python:tests.counting:Counting"'
    config.write_text(
        f"[bundles.small]\n{source}\ntranscript-size = 1\n[bundles.private]\n{source}\ntranscripts = false"
    )
    folder = stack.folder / "kept"
    broker = await stack.broker(f"--config={config}", f"--state-dir={folder}", source=None)

    async def played(bundle, word):
        rollout = await Rollout(session, await stack.facade(broker, f"--bundle={bundle}")).seed()
        await rollout.call("act", {"do": "echo", "text": word, "times": 100_000})
        verdict = await rollout.verify(rollout.transcript(word * 2))
        return "\n".join(await conversation(stack, broker, verdict["broker_episode"]))

    small = await played("small", "open")
    assert re.search(r"tool +(open)+\w*\n +\[399,\d+ bytes left out\]\n +\w+\nmodel +openopen\n", small), small
    private = await played("private", "hush")
    assert "prompt   (not kept)" in private and "tool     (not kept)" in private and "scored   reward 0" in private
    on_disk = b"".join(path.read_bytes() for path in folder.glob("journal.sqlite*"))
    assert (b"openopen" in on_disk, b"hushhush" in on_disk) == (True, False)


async def test_a_reward_that_the_facade_overruled_is_pointed_out(stack, session):
    broker = await stack.broker()
    rollout = await Rollout(session, await stack.facade(broker)).seed()
    await rollout.call("increment")
    seen = await rollout.call("verify", row() | {"response": response()})
    verdict = await rollout.verify({"output": [{"type": "function_call_output", "output": seen}]})
    path = stack.folder / "rollouts.jsonl"
    path.write_text(json.dumps(verdict))
    _, output = await stack.run("episode-broker", "episodes", f"--broker={broker.address}", f"{path}:1")
    assert "reward 1\n\nBut the trainer has it as scored 0.0: the model posted a verify" in output


async def test_each_of_many_episodes_at_once_has_its_own_texts_after_a_hand_over(stack):
    folder = stack.folder / "kept"
    broker = await stack.broker("--capacity=500", "--hand-over", f"--state-dir={folder}")

    async def play(client):
        async with client.play(split="all") as episode:
            for number in range(3):
                await episode.call("act", {"do": "echo", "text": f"{episode.id} {number}"})
            await episode.verify(episode.id)
            return episode.id

    async with Client(broker.address) as client:
        played = await asyncio.gather(*(play(client) for _ in range(1000)))
    broker.signal(signal.SIGTERM)
    await broker.ended()
    with contextlib.closing(Store(folder)) as store:
        for episode in played:
            texts = [text for event in store.timeline(episode) for _, text in event.texts.ListFields()]
            assert texts == ["Count.", *(f"{episode} {number}" for number in range(3)), episode]


def test_a_row_that_is_its_own_task_shows_its_own_prompts(tmp_path):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": [{"text": "2+2?"}]}, 7]
    rows = rows_of(1, row=json.dumps({"responses_create_params": {"input": messages}}).encode())
    with journal_of(tmp_path, [rows]) as store:
        (episode,) = list_episodes(store, pb.ListEpisodesRequest(episode=rows[0].episode))
    said = [(turn.speaker, turn.lines) for turn in conversation_of(episode).turns]
    assert said == [("system", ["Be brief."]), ("prompt", ["2+2?"]), ("scored", ["reward 1"])]


def test_the_largest_arguments_are_shortened_to_fit_a_message(tmp_path):
    rows = rows_of(None)
    for _ in range(4):
        rows.append(Row(rows[0].episode, OTHER, pb.Event(called={"call": {"arguments": b"x" * (16 << 20)}}), None))
    with journal_of(tmp_path, [rows]) as store:
        (episode,) = list_episodes(store, pb.ListEpisodesRequest(episode=rows[0].episode))
    assert 15 << 20 < episode.ByteSize() < 17 << 20
    assert b" bytes left out]" in episode.events[-1].called.call.arguments


@pytest.mark.parametrize(
    ("content", "number"),
    [
        (LINE, 1),
        (b"\xef\xbb\xbf" + LINE + b"\r\n", 1),
        (b"\r\n" + LINE + b"\r\n\r\n", 2),
        (b"\r" + LINE + b"\r", 2),
        (b"\n\xef\xbb\xbf" + LINE, 2),
    ],
)
def test_a_rollouts_line_is_read_as_editors_save_it(tmp_path, monkeypatch, content, number):
    (tmp_path / "a:b.jsonl").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    given = (f"{tmp_path}/a:b.jsonl:{number}", "-", f" {ID.upper()}\r")
    assert [wanted_by(each).episode for each in given] == [ID] * 3


@pytest.mark.parametrize(
    ("content", "argument", "cause"),
    [
        (LINE, "r.jsonl", "add the line, as in r.jsonl:1"),
        (LINE, "r.jsonl:0", "counted from 1"),
        (LINE, "r.jsonl:2", "has no line 2. It has 1"),
        (LINE, "other.jsonl:1", "No such file"),
        (b"\n" + LINE, "r.jsonl:1", "is blank"),
        (LINE[:-1], "r.jsonl:1", "is not JSON"),
        (LINE[:-5], "r.jsonl:1", "cut short"),
        (LINE.decode().encode("utf-16"), "r.jsonl:1", "UTF-8"),
        (b"[]", "r.jsonl:1", "is not a JSON object"),
        (b"{}", "r.jsonl:1", "has no broker_episode"),
        (b'{"broker_episode": "none", "failure_reason": "no cookie"}', "r.jsonl:1", "without an episode: no cookie"),
        (LINE + b"\n" + LINE, "-", "several lines"),
        (b"", "-", "no line"),
    ],
)
def test_anything_else_is_refused_by_its_cause(tmp_path, monkeypatch, content, argument, cause):
    (tmp_path / "r.jsonl").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(BrokerError, match=cause):
        wanted_by(argument)
