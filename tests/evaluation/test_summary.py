import pytest

from broker.episodes import Task
from broker.evaluation.problems import Problem
from broker.evaluation.summary import Summary, _student


def lines_for(*tasks, pass_reward=1):
    """A reward that is text is a mask's kind."""
    problems = [Problem(f"t{index}", Task("all", index), {}) for index in range(len(tasks))]
    summary = Summary(problems, max(map(len, tasks)), pass_reward)
    for task_index, rewards in enumerate(tasks):
        for rollout_index, reward in enumerate(rewards):
            outcome = {"mask_sample": True, "failure_kind": reward, "failure_reason": "a\nb", "reward": 0}
            line = {"_ng_task_index": task_index, "_ng_rollout_index": rollout_index}
            line["response"] = {"usage": {"input_tokens": 100, "output_tokens": 1}}
            summary.add(line | (outcome if isinstance(reward, str) else {"reward": reward}))
    return summary.lines()


def test_masks_count_for_nothing_and_each_task_counts_once():
    assert lines_for([1, 0, 0, 0], [1, 1, "lost", "lost"], [0.1, 0.1, 0.1, 0.1], ["late"] * 4) == [
        "played   10 scored on 3 tasks, 6 masked",
        "reward   0.45, with a 95% interval of -0.7479 to 1.648",
        "pass@k   pass@1 0.417, pass@2 0.5, pass@4 0.5, for a reward of at least 1",
        "masked   4 as late, such as: a b",
        "masked   2 as lost, such as: a b",
        "tokens   1,600 read, 16 written",
        "learning 2 of 3 tasks teach nothing, since their reward never differed: t1 (1), t2 (0.1)",
    ]


def test_one_tasks_interval_comes_from_its_rollouts_and_one_rollout_has_none():
    assert lines_for([0, 1, 0, 1])[1] == "reward   0.5, with a 95% interval of -0.4186 to 1.419"
    assert lines_for([0.5], pass_reward=0.5)[1:3] == ["reward   0.5", "pass@k   pass@1 1, for a reward of at least 0.5"]
    assert not any(line.startswith("reward") for line in lines_for(["lost"]))


@pytest.mark.parametrize(("freedom", "tabled"), [(10, 2.228), (11, 2.201), (30, 2.042), (1000, 1.962)])
def test_students_percentile_is_that_of_the_tables(freedom, tabled):
    assert _student(freedom) == pytest.approx(tabled, rel=1e-3)
