"""A grade that is no grade masks an AgentEnv episode, and a finite one counts whatever its type."""

import json
import math
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest

from broker.episodes import FAST_LANE, Answer, EpisodeFailed, Kind
from tests import bundles
from tests.sources.bundle_plays import playing

GRADES_BY_REPLY = """
import numpy as np

async def verify(mcp_url, run):
    return {
        "nan": [{"score": 0}, {"score": np.float32("nan")}],
        "generator": ({"score": score} for score in [0, float("nan")]),
        "none": None,
        "finite": [{"result": np.True_, "score": np.float32(0.5), "weight": np.int64(3), "seen": np.arange(2)}],
        "empty": [],
    }[run.turns[0].reply.text]
"""


def scores_of(verifications, *steps):
    from broker.sources.agentenv.grades import scores_by_step

    return scores_by_step(steps, verifications)


@pytest.mark.parametrize("field", ["result", "score", "weight"])
@pytest.mark.parametrize(
    "value",
    [
        math.nan,
        -math.inf,
        np.float16("inf"),
        np.longdouble("nan"),
        np.array(np.nan),
        np.ma.masked,
        Decimal("NaN"),
    ],
    ids=repr,
)
def test_what_is_not_finite_spoils_its_step_and_the_aggregates_of_it_and_no_other(field, value):
    from broker.sources.agentenv.grades import plain_criteria

    scores = scores_of(
        {
            "judge": {"results": plain_criteria([{field: value}]), "score": 1.0},
            "tests": {"results": [{"result": "nan", "score": None, "seconds": math.inf}], "score": np.float32(0.5)},
            "total": {"source_verifier_ids": ["tests", "judge"], "score": 1.0},
            "outer": {"source_verifier_ids": ["total"], "score": 0.0},
            "apart": {"source_verifier_ids": ["tests"], "score": 0.5},
        }
    )
    assert [step for step, score in scores.items() if math.isnan(score)] == ["judge", "total", "outer"]
    assert scores["tests"] == scores["apart"] == 0.5


def test_a_weight_that_agentenv_reads_as_nan_spoils_its_step_though_it_is_text():
    assert math.isnan(scores_of({"judge": {"results": [{"weight": "nan"}], "score": 0.0}})["judge"])


def test_a_reward_file_of_nan_spoils_the_1_that_agentenv_makes_of_it():
    from agent_env.task_step.task_steps.verifiers import run_container_unit_tests_verifier as tests

    step = SimpleNamespace(id="tests", verifier_id="key", reward_path="/reward.txt")
    score = tests.RunContainerUnitTestsVerifierTaskStep._parse_reward("nan\n")
    assert score == 1
    assert math.isnan(scores_of({"key": {"score": score, "extracted_files": {"/reward.txt": "nan\n"}}}, step)["tests"])


@pytest.mark.parametrize("rubric", ["binary", "partial", "evidence"])
@pytest.mark.parametrize("outcomes", [{}, {"outcomes": {"min": -1, "max": 1}}, {"outcomes": [{"score": 1}]}])
def test_a_judge_that_answers_nan_spoils_its_rubric(rubric, outcomes):
    from agent_env.task_step.task_steps.verifiers.judge_utils import judge_output_format

    from broker.sources.agentenv import patches

    patches._keep_a_judges_nan()

    def score_of(said):
        read = getattr(judge_output_format, f"diagnose_rubric_{rubric}_response")
        rows, _ = read(json.dumps({"results": [{"id": "a", "score": said}]}), [{"id": "a"} | outcomes])
        return scores_of({"rubric": {"results": rows, "score": 1.0}})["rubric"]

    assert math.isnan(score_of(math.nan))
    assert score_of(1) == 1


@pytest.mark.parametrize("lane", [FAST_LANE, "the episode API"])
async def test_both_lanes_mask_what_is_no_grade_through_an_aggregate_and_count_numpys_grades(serve, folder, lane):
    (bundles.counter(folder) / "artifacts/reach-2/verify.py").write_text(GRADES_BY_REPLY)
    bundles.edit_steps(folder, "to-2", count={"verifier_id": "counted", "prompt_id": "first"})
    for name, aggregator in [("total", "weighted_average"), ("passed", "all_pass")]:
        step = {"id": name, "type": "aggregate_verifiers", "verifier_ids": ["counted"], "score_aggregator": aggregator}
        bundles.insert_step(folder, "to-2", step)
    (folder / "tasks/to-3.json").write_text((folder / "tasks/to-2.json").read_text())
    source, tasks = await serve(folder, "total")

    async def outcome(reply):
        async with playing(source, replace(tasks[0], lane=lane)) as episode:
            try:
                verdict = await episode.score(Answer(reply))
            except EpisodeFailed as failed:
                return failed.failure.kind
            return verdict.failure.kind if verdict.failure else verdict.scores

    assert [await outcome(reply) for reply in ("nan", "generator", "none")] == [Kind.SCORING_FAILED] * 3
    assert await outcome("finite") == {"count": 0.5, "total": 0.5, "passed": 1}
    assert await outcome("empty") == {"count": 0, "total": 0, "passed": 0}
