"""An environment that is a plain class."""

import asyncio
import json

import pytest

from broker.episodes import Answer, BrokerError, EpisodeFailed, Kind
from broker.settings.reading import checked_source
from broker.sources import BadArguments
from broker.sources.compliance import CHECKS, Subject
from broker.sources.spec import SourceSpec
from broker.sources.versions.version import Version
from tests.sources.classes.plays import GUESS, call, from_the_manual, playing


def env(*body, tasks='{"train": [{"prompt": "Go."}]}', score="def score(self, reply): return 0", before=""):
    """The class begins on line 3 of its file, and `body` on line 5."""
    lines = [f"tasks = {tasks}" if tasks else "pass", *(line for each in body for line in each.splitlines()), score]
    return f"{before or 'pass'}\nclass Mine(Environment):\n" + "".join(f"    {line}\n" for line in lines)


async def test_the_starter_is_the_readmes_and_is_compliant_and_scored(load):
    assert GUESS.read_text() == from_the_manual("guess.py")
    source = await load(GUESS.read_text())
    for check in CHECKS:
        await check(Subject(source, source.catalog))
    async with playing(source, 40) as episode:
        assert [await call(episode, "guess", number=n) for n in (50, 25, 40)] == ["lower", "higher", "right"]
        assert (await episode.score(Answer())).reward == 1 / 3
    assert "40" not in repr(source.catalog.tasks[40].prompt)


TYPED = '''
@tool
def move(self, to: Point, json: Literal["a", "b"], _via: list[int] = [], pace: Annotated[int, Field(ge=1)] = 1):
    """Move somewhere.

    Args:
        to: Where to go.
    """
    _via.append(0)
    return {"to": to, "via": _via, "pace": pace}
'''
POINT = "from typing import *; from pydantic import *; Point = create_model('Point', x=(float, ...))"


async def test_a_schema_comes_from_hints_and_docstring_and_arguments_arrive_as_their_types(load):
    source = await load(env(TYPED, before=POINT))
    [move] = source.catalog.toolsets["Mine"]
    assert (move.description, move.parameters["required"]) == ("Move somewhere.", ["to", "json"])
    assert move.parameters["properties"] == {
        "to": {"$ref": "#/$defs/Point", "description": "Where to go."},
        "json": {"enum": ["a", "b"], "type": "string"},
        "_via": {"default": [], "items": {"type": "integer"}, "type": "array"},
        "pace": {"default": 1, "minimum": 1, "type": "integer"},
    }
    async with playing(source) as episode:
        for _ in range(2):
            said = await call(episode, "move", to={"x": "2"}, json="a")
            assert json.loads(said) == {"to": {"x": 2.0}, "via": [0], "pace": 1}
        with pytest.raises(BadArguments) as mistake:
            await call(episode, "move", to={}, pace=0, self=1)
        assert [name in str(mistake.value) for name in ("to.x: Field", "json: Field", "pace:", "self:")] == [True] * 4
        assert (await episode.score(Answer())).failure is None


async def test_each_episode_has_its_own_copy_of_the_task_and_of_inherited_attributes(load):
    source = await load("""
        import collections, types
        class Base(Environment):
            seen = []
            counts = {"calls": collections.Counter()}
        class Mine(Base):
            tasks = [{"prompt": "Go.", "cards": [1, 2]}]
            board = types.SimpleNamespace(moves=0)
            def __init__(self):
                self.first = self.task["cards"].pop()
            @tool
            async def step(self):
                self.seen.append(1); self.counts["calls"].update("a"); self.board.moves += 1
                return [len(self.seen), self.counts["calls"]["a"], self.board.moves, self.first]
            def score(self): return 0
    """)
    for _ in range(2):
        async with playing(source) as one, playing(source) as other:
            assert [await call(each, "step") for each in (one, one, other)] == ["[1,1,1,2]", "[2,2,2,2]", "[1,1,1,2]"]


async def test_a_thousand_plain_methods_block_at_once_and_each_episode_keeps_to_one_thread(load):
    source = await load("""
        import sqlite3, threading
        everybody = threading.Barrier(1000, timeout=120)
        closed = []
        class Mine(Environment):
            tasks = {"train": [{"prompt": "Go.", "n": n} for n in range(1000)]}
            def setup(self): self.data = sqlite3.connect(":memory:")
            @tool
            def wait(self): everybody.wait()
            def score(self, reply): return self.data.execute("select ?", [self.task["n"]]).fetchone()[0]
            def cleanup(self): self.data.close(); closed.append(1)
    """)

    async def play(index):
        async with playing(source, index) as episode:
            await call(episode, "wait")
            return (await episode.score(Answer())).reward

    assert await asyncio.gather(*map(play, range(1000))) == list(range(1000))
    assert len(source.module.closed) == 1000


@pytest.mark.parametrize(
    ("returned", "reward", "components"),
    [
        ("reply == 'yes'", 1, {}),
        ("{'right': 0.5, 'short': __import__('numpy').float32(0.25)}", 0.75, {"right": 0.5, "short": 0.25}),
        ("__import__('broker').episodes.Verdict(2)", 2, {}),
    ],
)
async def test_a_score_is_a_number_or_has_named_parts(load, returned, reward, components):
    async with playing(await load(env(score=f"async def score(self, reply): return {returned}"))) as episode:
        verdict = await episode.score(Answer("yes"))
    assert (verdict.failure, verdict.reward, verdict.components) == (None, reward, components)


@pytest.mark.parametrize("returned", ["None", "'1'", "float('nan')", "{}", "{'a': 1, 'b': None}"])
async def test_a_score_that_is_no_number_is_masked_with_its_line(load, returned):
    source = await load(env(score=f"def score(self, reply): return {returned}"))
    async with playing(source) as episode:
        failure = (await episode.score(Answer())).failure
    assert failure.kind == Kind.SCORING_FAILED and failure.reason.startswith(f"{source.file}:5: score returned")


@pytest.mark.parametrize("raising", ["{}['key']", "next(iter([]))", "__import__('json').loads('')"])
@pytest.mark.parametrize(
    ("method", "kind"), [("setup", Kind.DEPLOY_FAILED), ("act", Kind.ENVIRONMENT_ERROR), ("score", Kind.SCORING_FAILED)]
)
async def test_what_a_method_raises_masks_with_the_users_own_line_and_cleanup_still_runs(load, method, kind, raising):
    body = f"def at(self, step): step == '{method}' and {raising}", "def setup(self): self.at('setup')"
    body += "@tool\ndef act(self): self.at('act')", "def cleanup(self): closed.append(1)"
    source = await load(env(*body, score="def score(self): self.at('score')", before="closed = []"))
    with pytest.raises(EpisodeFailed) as failed:
        async with playing(source) as episode:
            await call(episode, "act")
            await episode.score(Answer())
    assert (failed.value.failure.kind, source.module.closed) == (kind, [1])
    assert failed.value.failure.reason.endswith(f"at {source.file}:5")


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        (env(tasks=""), 3, "Mine has no tasks. Write it as"),
        (env(tasks="{'train': []}"), 3, "the tasks of Mine are empty"),
        (env(tasks="{'train': 5}"), 3, "tasks['train'] is 5"),
        (env(tasks="{'train': ['Go.']}"), 3, "tasks['train'][0] is 'Go.'. Make each task a dict"),
        (env(tasks="[{'question': 1}]"), 3, "has no \"prompt\", but only ['question']. Add one"),
        (env(tasks="({'prompt': 1 / n} for n in [0])"), 4, "ZeroDivisionError"),
        (env(score=""), 3, "Mine has no score. Add"),
        (env(score="score = 0"), 3, '"score" is 0, and must be a method'),
        (env(score="def score(self, reply, task): pass"), 5, "is given only self and the model's last reply"),
        (env("def __init__(self, task): pass"), 5, "Its task is in self.task"),
        (env("def set_up(self): pass"), 5, 'would never be called. Name it "setup"'),
        (env("def tearDown(self): pass"), 5, 'Name it "cleanup"'),
        (env("@tool\ndef act(self, number): pass"), 5, '"number" has no type hint'),
        (env("@tool\ndef act(number: int): pass"), 5, '"act" lacks self'),
        (env("@tool\ndef act(self, *numbers: int): pass"), 5, "Make each argument a plain, named one"),
        (env("@tool\ndef act(self, what: Environment): pass"), 5, "give no schema"),
        (env("@tool\ndef act(self, what: 'Unknown'): pass"), 5, "NameError"),
        (env("@tool\ndef verify(self): pass"), 5, "one of Gym's routes. Rename it"),
        (env(score="@tool\n    def score(self): pass"), 5, "is not for the model to call"),
        (env("@tool()\ndef act(self): pass"), 5, "TypeError"),
        (env("lock = __import__('threading').Lock()"), 3, '"lock" cannot be copied for each episode'),
        (env("image = './not-there'"), 3, "not-there/Dockerfile. Make image a folder"),
    ],
)
async def test_a_mistake_is_reported_with_its_file_line_and_fix(load, tmp_path, text, line, said):
    with pytest.raises(BrokerError) as refused:
        await load(text)
    [file] = tmp_path.glob("*.py")
    assert said in str(refused.value) and f"{file}:{line}" in str(refused.value)


async def test_a_split_may_be_a_file_as_people_save_it_or_any_iterable(load, tmp_path):
    (tmp_path / "train.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "a", "id": 7}\r\n\r\n{"prompt": "b"}')
    chat = "[{'role': 'system', 'content': 's'}, {'role': 'user', 'content': text}]"
    source = await load(env(tasks=f"{{'train': 'train.jsonl', 'eval': ({{'prompt': {chat}}} for text in 'c')}}"))
    assert [(task.place, task.task_id, task.system_prompt, task.prompt) for task in source.catalog.tasks] == [
        ("train[0]", "7", "", "a"),
        ("train[1]", "", "", "b"),
        ("eval[0]", "", "s", "c"),
    ]
    (tmp_path / "train.jsonl").write_text('{"prompt": "a"}\n{"prompt": ')
    with pytest.raises(BrokerError, match=r"train\.jsonl:2 is not JSON"):
        await load(env(tasks="'train.jsonl'"))


async def test_a_digest_follows_every_field_and_is_the_same_at_each_load(load):
    async def digest(fields):
        source = await load(env(tasks=f"[{{'prompt': 'Go.', {fields}}}]", before="import random, datetime, numpy"))
        return source.catalog.tasks[0].digest

    odd = "'a': random.random(), 'b': lambda: 0, 'c': datetime.date(2020, 1, 1), 'd': b'\\xff', 'e': object()"
    assert await digest(odd) == await digest(odd)
    assert await digest("'a': 1, 'b': 2") == await digest("'b': 2, 'a': 1")
    differing = ["'a': 1", "'a': 2", "'b': 1", "'a': numpy.arange(2)", "'a': numpy.arange(3)"]
    assert len({await digest(fields) for fields in differing}) == len(differing)


async def test_a_file_with_several_classes_needs_a_name_and_one_with_none_is_refused(load):
    with pytest.raises(BrokerError, match=r"defines Mine and Other\. Name one, as in FILE\.py:Mine"):
        await load(env() + "class Other(Environment): pass")
    with pytest.raises(BrokerError, match="defines no environment"):
        await load("")


def test_files_of_one_name_are_sources_of_their_own_and_one_that_python_cannot_import_is_refused(tmp_path):
    for path in ("a/env.py", "b/env.py", "random.py", "v1.2.py"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(f"# {path}")
    one, other = (SourceSpec(checked_source(source, tmp_path)) for source in ("a/env.py", "b/env.py:Named"))
    assert (one.default_name, other.default_name, other.source) == ("env", "Named", f"{tmp_path}/b/env.py:Named")
    assert Version.read(one).digest != Version.read(other).digest
    for name, refusal in (("random.py", "another module"), ("v1.2.py", "another module"), ("gone.py", "no file")):
        with pytest.raises(BrokerError, match=refusal):
            checked_source(name, tmp_path)
