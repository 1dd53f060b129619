"""What a worker makes of the values that a source gives it."""

import asyncio
import datetime
import json
import math
import uuid
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import orjson
import pandas as pd
import pytest

from broker.episodes import BrokerError, Catalog, EpisodeFailed, Failure, Kind, Output, Task, TaskIndex, Tool, Verdict
from broker.wire import codec
from broker.workers.validation.results import validate_catalog, validate_tools, validate_verdict

Split = Enum("Split", {"TRAIN": "train"})
USER = {"role": "user", "content": "Go."}
SYSTEM = {"role": "system", "content": "Be brief."}
IMAGE = {"type": "input_image", "image_url": "data:,"}
NO_ARGUMENTS = {"type": "object", "properties": {}}


def task(**fields):
    return Task(**{"split": "train", "index": 0} | fields)


def at_the_broker(*tasks, **fields):
    return codec.decode_catalog(codec.encode_catalog(validate_catalog(Catalog(tasks, **fields))))


def offered(*tools):
    return codec.decode_tools(validate_tools(tools)[0])


def scored(verdict):
    return codec.decode_verdict(codec.encode_verdict(validate_verdict(verdict, must_add_up=True)))


@pytest.mark.parametrize(
    ("field", "given", "meant"),
    [
        ("task_id", 17, "17"),
        ("task_id", 0, "0"),
        ("task_id", 2**100, str(2**100)),
        ("task_id", np.int64(17), "17"),
        ("task_id", 17.0, "17"),
        ("task_id", np.float32(1.5), "1.5"),
        ("task_id", Decimal("1.50"), "1.50"),
        ("task_id", uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("task_id", Path("tasks/a.json"), "tasks/a.json"),
        ("task_id", datetime.date(2020, 1, 2), "2020-01-02"),
        ("task_id", ("level", np.int8(3)), "level/3"),
        ("task_id", b"abc", "abc"),
        ("task_id", "a\ud800", "a?"),
        ("task_id", None, ""),
        ("task_id", math.nan, ""),
        ("task_id", pd.NA, ""),
        ("split", Split.TRAIN, "train"),
        ("split", 2024, "2024"),
        ("index", np.int64(3), 3),
        ("index", 3.0, 3),
        ("index", "3", 3),
        ("toolset", 7, "7"),
        ("toolset", "a\ud800", "a?"),
        ("turns", None, 0),
        ("turns", np.float64(2), 2),
        ("system_prompt", math.nan, ""),
        ("system_prompt", [SYSTEM], "Be brief."),
        ("prompt", [{"type": "input_text", "text": "One."}, {"type": "text", "text": "Two."}], "One.\nTwo."),
        ("prompt", ("Go.",), "Go."),
        ("prompt", np.str_("Go."), "Go."),
        ("prompt", USER, "Go."),
        ("prompt", [SimpleNamespace(role="user", content=[SimpleNamespace(type="text", text="Go.")])], "Go."),
        ("row", {"answer": 4}, b""),
    ],
)
def test_a_tasks_field_is_taken_as_meant_and_its_source_gets_its_own_task_back(field, given, meant):
    own = task(**{field: given})
    [served] = at_the_broker(own).tasks
    assert getattr(served, field) == meant
    assert TaskIndex(validate_catalog(Catalog([own]))).find(served) is own


@pytest.mark.parametrize("holder", [list, tuple, np.array])
def test_a_prompt_of_messages_gives_the_system_prompt_too(holder):
    [served] = at_the_broker(task(prompt=holder([SYSTEM, USER]))).tasks
    assert (served.system_prompt, served.prompt) == ("Be brief.", "Go.")


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("split", ""),
        ("split", None),
        ("split", "s" * 257),
        ("index", 0.5),
        ("index", math.nan),
        ("index", True),
        ("index", 2**63),
        ("task_id", object()),
        ("task_id", {"id": 1}),
        ("task_id", "x" * 4097),
        ("toolset", {"a", "b"}),
        ("turns", -1),
        ("prompt", None),
        ("prompt", math.nan),
        ("prompt", Path("prompt.txt")),
        ("prompt", [IMAGE]),
        ("prompt", [{"role": "user", "content": [IMAGE]}]),
        ("prompt", [USER, {"role": "assistant", "content": "Gone."}, USER]),
        ("system_prompt", [USER]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_field_with_no_plain_meaning_is_refused_by_its_name_and_its_tasks_place(field, given):
    with pytest.raises(BrokerError, match=rf"tasks\[1\], {field} "):
        validate_catalog(Catalog([task(index=9), task(**{field: given})]))


@pytest.mark.parametrize(
    ("catalog", "cause"),
    [
        (Catalog([task(index=3), task(index=3.0)]), 'split "train" have the index 3'),
        (Catalog([{"split": "train"}]), "Give a broker.episodes.Task"),
        (Catalog([]), "lists no tasks"),
        (Catalog(None), "tasks are None"),
        (Catalog([task()], components=2), "components are 2"),
        ([task()], "Return a broker.episodes.Catalog"),
    ],
)
def test_a_catalog_that_cannot_be_served_is_refused_with_the_cause(catalog, cause):
    with pytest.raises(BrokerError, match=cause):
        validate_catalog(catalog)


def test_tasks_may_come_from_a_generator_and_their_prompts_are_not_copied():
    tasks = [task(index=index, prompt=f"é{index}") for index in range(3)]
    catalog = validate_catalog(Catalog(each for each in tasks))
    assert [id(each.prompt) for each in catalog.tasks] == [id(each.prompt) for each in tasks]


@pytest.mark.parametrize(("given", "meant"), [("value", ("value",)), (set("cab"), tuple("abc")), ([1, 2], ("1", "2"))])
def test_a_catalogs_components_are_names_in_an_order_that_every_worker_shares(given, meant):
    assert at_the_broker(task(), components=given, heavy=np.True_).components == meant


@pytest.mark.parametrize(
    "given",
    [
        Tool("look"),
        Tool("look", None, None),
        Tool("look", "", {}),
        Tool("look", "", MappingProxyType({"type": "object"})),
        {"type": "function", "name": "look"},
        {"type": "function", "function": {"name": "look"}},
        {"name": "look", "inputSchema": {"type": "object"}},
    ],
)
def test_a_tool_without_arguments_has_an_objects_whole_schema_however_it_is_given(given):
    assert offered(given) == [Tool("look", "", NO_ARGUMENTS)]


def test_a_schema_may_hold_what_data_libraries_give():
    given = {"enum": np.arange(2), "maximum": Decimal("1.5"), "examples": {"b", "a"}, "description": "\ud800", 1: ()}
    [tool] = offered(Tool("pick", "", {"properties": {"n": given}}))
    meant = {"enum": [0, 1], "maximum": 1.5, "examples": ["a", "b"], "description": "?", "1": []}
    assert tool.parameters == {"type": "object", "properties": {"n": meant}}


def test_an_integer_past_64_bits_stays_whole_in_a_schema():
    schema = {"type": "object", "properties": {"n": {"maximum": 2**100 + 1}}}
    assert offered(Tool("pick", "", schema))[0].parameters == schema


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (Tool("alone"), "Give a list"),
        ([len], "Give a broker.episodes.Tool"),
        ([Tool(7)], "name is a string"),
        ([Tool("t", "", int)], 'parameters of "t"'),
        ([Tool("t", "", {"default": object()})], "cannot be written as JSON"),
    ],
)
def test_tools_that_cannot_be_offered_mask_their_episode_with_the_cause(tools, cause):
    with pytest.raises(EpisodeFailed, match=cause):
        validate_tools(tools)


@pytest.mark.parametrize(
    ("given", "read"),
    [(5.0, "5.0"), (np.int64(5), "5"), (Decimal("1.10"), "1.10"), (None, ""), (b"\xffa", "\ufffda"), ([1], "[1]")],
)
def test_an_output_that_is_not_text_is_read_as_text(given, read):
    assert codec.encode_output(Output(given, is_error=np.False_)).text == read


def test_an_output_that_is_a_table_is_json_and_one_with_no_text_is_never_shown():
    assert json.loads(codec.encode_output(Output({"n": np.int64(1), "big": 2**70})).text) == {"n": 1, "big": 2**70}
    with pytest.raises(ValueError, match="Event"):
        codec.encode_output(Output(asyncio.Event()))


@pytest.mark.parametrize("half", [np.float32(0.5), np.array(0.5), Decimal("0.5"), Fraction(1, 2)])
def test_any_kind_of_number_is_a_reward_a_component_or_a_score(half):
    given = Verdict(half, {"a": half, 2: 0.0}, pd.Series({"s": half, "gap": math.nan}))
    assert scored(given) == Verdict(0.5, {"a": 0.5, "2": 0.0}, {"s": 0.5})


@pytest.mark.parametrize("seed", range(20))
def test_components_summed_in_float32_add_up_to_the_reward_which_stays_as_it_was(seed):
    generator = np.random.default_rng(seed)
    parts = generator.normal(scale=10.0 ** (seed % 7 - 3), size=2 + 3 * seed).astype("float32")
    verdict = scored(Verdict(parts.sum(), dict(enumerate(parts))))
    assert (verdict.failure, verdict.reward) == (None, float(parts.sum()))
    assert math.isclose(sum(verdict.components.values()), verdict.reward, abs_tol=1e-9)


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        (Verdict(0.7, {"a": 0.3, "b": 0.4001}), "add up to"),
        (Verdict(1.0, {"a": 1e308, "b": 1e308}), "add up to"),
        (Verdict(np.float32("nan")), "not a finite number"),
        (Verdict(Decimal("sNaN")), "not a finite number"),
        (Verdict(np.str_("1")), "not a finite number"),
        (Verdict(1.0, {"a": pd.NA}), "not a finite number"),
        (Verdict(1.0, [1.0]), "components are"),
        (Verdict(1.0, extra=b"[1]"), "extra is"),
        (Verdict(1.0, extra=b"{"), "extra is not JSON"),
        (Verdict(1.0, extra={"n": 10**400}), "extra is not JSON"),
        (Verdict(1.0, extra=b'{"n": %d}' % 10**400), "extra is not JSON"),
        (1.0, "Return a broker.episodes.Verdict"),
    ],
)
def test_a_verdict_with_no_plain_meaning_is_masked_with_the_cause(verdict, cause):
    masked = scored(verdict)
    assert (masked.reward, masked.failure.kind) == (0, Kind.SCORING_FAILED)
    assert cause in masked.failure.reason


@pytest.mark.parametrize("extra", [{"loss": np.float32("nan")}, '{"loss": null}', b'{"loss": NaN}'])
def test_a_verdicts_extra_fields_leave_as_json_that_gym_accepts(extra):
    assert orjson.loads(scored(Verdict(1.0, None, None, extra=extra)).extra) == {"loss": None}


def test_an_exception_may_be_a_failures_reason():
    assert scored(Verdict.masked(Kind.LOST, OSError("gone"))).failure == Failure(Kind.LOST, "gone")
