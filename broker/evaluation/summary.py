"""What a run's rollouts come to. It keeps a few numbers for each task, and nothing for each rollout."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from broker.console.text import counted
from broker.episodes import running_mean
from broker.evaluation.problems import ROLLOUT_INDEX, TASK_INDEX, Problem
from broker.rewards import are_same
from broker.rows.messages import objects_in
from broker.rows.row import Fields, Row

_NAMED_TASKS = 8
_NORMAL = statistics.NormalDist().inv_cdf(0.975)
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
"""Its 97.5th percentile, from one degree of freedom up."""


@dataclass(slots=True)
class _Task:
    played: int = 0
    """A bit for each rollout that has been scored."""
    passed: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """Of the differences from the mean."""
    differs: bool = False

    @property
    def count(self) -> int:
        return self.played.bit_count()


class Summary:
    def __init__(self, problems: Sequence[Problem], repeats: int, pass_reward: float) -> None:
        self.scored = 0
        self.masks = Counter[str]()
        self._problems = problems
        self.repeats = repeats
        self._pass_reward = pass_reward
        self._tasks = defaultdict[int, _Task](_Task)
        self._mean = 0.0
        self._reasons: dict[str, str] = {}
        self._cut_off = 0
        self._tokens = Counter[str]()
        self._has_tools = False
        self._has_calls = False

    def has(self, task_index: int, rollout_index: int) -> bool:
        return task_index in self._tasks and bool(self._tasks[task_index].played >> rollout_index & 1)

    def add(self, line: Fields) -> None:
        if line[ROLLOUT_INDEX] >= self.repeats or self.has(line[TASK_INDEX], line[ROLLOUT_INDEX]):
            return
        usage = line["response"].get("usage") or {}
        self._tokens.update({name: usage.get(name, 0) for name in ("input_tokens", "output_tokens")})
        if line.get("mask_sample"):
            self.masks[line["failure_kind"]] += 1
            self._reasons.setdefault(line["failure_kind"], line["failure_reason"])
            return
        reward = line["reward"]
        self.scored += 1
        self._mean = running_mean(self._mean, reward, self.scored)
        self._cut_off += line["response"].get("status") == "incomplete"
        self._has_tools |= bool(Row(line).tool_names)
        self._has_calls |= any(
            item.get("type") == "function_call" for item in objects_in(line["response"].get("output"))
        )
        task = self._tasks[line[TASK_INDEX]]
        task.played |= 1 << line[ROLLOUT_INDEX]
        task.passed += reward >= self._pass_reward
        before = task.mean
        task.differs |= task.count > 1 and not are_same(reward, before)
        task.mean += (reward - before) / task.count
        task.squares += (reward - before) * (reward - task.mean)

    def so_far(self) -> str:
        masked = f", {self.masks.total():,} masked" if self.masks else ""
        return f"mean reward {self._mean:.3g}{masked}"

    def lines(self) -> list[str]:
        return [f"{label:<9}{text}" for label, text in self._rows()]

    def _rows(self) -> Iterator[tuple[str, str]]:
        cut_off = f". {self._cut_off:,} ran out of steps or context" if self._cut_off else ""
        yield (
            "played",
            f"{self.scored:,} scored on {counted(len(self._tasks), 'task')}, {self.masks.total():,} masked{cut_off}",
        )
        if self._tasks:
            yield "reward", self._reward()
            yield "pass@k", f"{', '.join(self._passes())}, for a reward of at least {self._pass_reward:g}"
        if self._has_tools and not self._has_calls:
            yield "tools", "none was ever called. Check that the model and its server are set up for tool calls"
        for kind, count in self.masks.most_common():
            yield "masked", f"{count:,} as {kind}, such as: {' '.join(self._reasons[kind].split())}"
        yield "tokens", f"{self._tokens['input_tokens']:,} read, {self._tokens['output_tokens']:,} written"
        if self._tasks:
            yield "learning", self._learning()

    def _reward(self) -> str:
        """Each task counts once. Rollouts of one task are alike, so the interval comes from the tasks' means."""
        tasks = list(self._tasks.values())
        mean = statistics.fmean(task.mean for task in tasks)
        if len(tasks) > 1:
            count, variance = len(tasks), statistics.variance(task.mean for task in tasks)
        else:
            count, variance = tasks[0].count, tasks[0].squares / max(1, tasks[0].count - 1)
        if count < 2:
            return f"{mean:.4g}"
        margin = _student(count - 1) * math.sqrt(variance / count)
        return f"{mean:.4g}, with a 95% interval of {mean - margin:.4g} to {mean + margin:.4g}"

    def _passes(self) -> Iterator[str]:
        """The chance that one of k rollouts passes, without bias, over the tasks that have that many."""
        most = max(task.count for task in self._tasks.values())
        for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
            tasks = [task for task in self._tasks.values() if task.count >= k]
            misses = (math.comb(task.count - task.passed, k) / math.comb(task.count, k) for task in tasks)
            yield f"pass@{k} {1 - statistics.fmean(misses):.3g}"

    def _learning(self) -> str:
        repeated = {index: task for index, task in sorted(self._tasks.items()) if task.count > 1}
        if not repeated:
            return "to see which tasks teach nothing, pass --repeats 4 or more"
        flat = [f"{self._problems[index].name} ({task.mean:g})" for index, task in repeated.items() if not task.differs]
        more = f" and {len(flat) - _NAMED_TASKS:,} more" if len(flat) > _NAMED_TASKS else ""
        named = f", since their reward never differed: {', '.join(flat[:_NAMED_TASKS])}{more}" if flat else ""
        return f"{len(flat):,} of {counted(len(repeated), 'task')} teach nothing{named}"


def _student(freedom: int) -> float:
    """Past the table, the first terms of its series are within a part in a thousand."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    z = _NORMAL
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
