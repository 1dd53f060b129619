"""How `make demo` and `make nemo-rl` end badly. The README's test runs the demo through."""

import signal

import psutil
import pytest

from broker.episodes import BrokerError
from examples import demo, nemo_rl_check
from tests.stack import is_running, until


async def test_ctrl_c_ends_all_that_the_demo_started(stack):
    (stack.folder / "tmp").mkdir()
    process = stack.start("python", "-u", "-m", "examples.demo", env={"TMPDIR": str(stack.folder / "tmp")})

    def family_once_gym_has_launched_a_server():
        assert process.popen.poll() is None, process.output
        family = psutil.Process(process.pid).children(recursive=True)
        launched = {each.pid for each in psutil.process_iter(["cmdline"]) if "app.py" in (each.info["cmdline"] or ())}
        return family if any(each.pid in launched for each in family) else None

    await until(lambda: "Starting NeMo Gym" in process.output or process.popen.poll() is not None)
    family = await until(family_once_gym_has_launched_a_server)
    process.signal(signal.SIGINT)

    assert await process.ended() == 130
    await until(lambda: not any(is_running(each.pid) for each in family), "the end of every process")
    assert not list((stack.folder / "tmp").iterdir())


def test_a_masked_rollout_is_shown_with_its_reason_and_fails_the_demo(capsys):
    masked = {"task_id": "t", "response": {"output": []}, "reward": 0, "mask_sample": True, "failure_reason": "[/why]"}
    with pytest.raises(BrokerError, match="masked"):
        demo.report([masked])
    assert "[/why]" in capsys.readouterr().out


def test_the_nemo_rl_check_says_what_it_needs(tmp_path):
    with pytest.raises(BrokerError, match="NEMO_RL=PATH"):
        nemo_rl_check.require_checkout(tmp_path)
    with pytest.raises(BrokerError, match="NEMO_RL_VENV=PATH"):
        nemo_rl_check.find_gym(tmp_path)


WORKSHOP, GUESS = "s_workshop_simple_agent", "s_guess_simple_agent"
TRIES = f"{WORKSHOP}/broker_tries/mean"
METRICS = {f"{WORKSHOP}/{name}/mean": 0.5 for name in ("value", "report", "reward")} | {f"{GUESS}/reward/mean": 0.25}
JOINED = {
    "mask_sample": [True, False, False, False, False],
    "total_reward": [0, 1, 1, 1, 0.25],
    "reward/value": [0, 0.8, 0.8, 0.8, 0],
    "reward/report": [0, 0.2, 0.2, 0.2, 0],
    "reward/rest": [0, 0, 0, 0, 0.25],
}
SOUND = {
    "train_agents": [WORKSHOP] * 18 + [GUESS] * 6,
    "prompts_per_step": 24,
    "task_ids": ["a", "a", "b", "b"],
    "step": {"total_reward": [1, 1, 0.5, 0.5, 0], "mask_sample": [False] * 4 + [True]},
    "joined": JOINED,
    "metrics": METRICS | {TRIES: 1.5},
    "processes": 4,
    "processes_left": 0,
}


@pytest.mark.parametrize(
    ("fault", "claim"),
    [
        ({"prompts_per_step": 64}, "fill a step"),
        ({"train_agents": [WORKSHOP, GUESS] * 12}, "its dataset"),
        ({"task_ids": ["a", "b", "a", "b"]}, "equal rewards"),
        ({"step": SOUND["step"] | {"mask_sample": [False] * 5}}, "bad row"),
        ({"joined": JOINED | {"mask_sample": [False] * 5}}, "joins the batch"),
        ({"joined": JOINED | {"total_reward": [0, 1, 1, 1, 1]}}, "add up"),
        ({"joined": {name: column[:-1] for name, column in JOINED.items()}}, "in one batch"),
        ({"metrics": SOUND["metrics"] | {f"{GUESS}/reward/mean": 0.5}}, "its own figures"),
        ({"metrics": SOUND["metrics"] | {f"{WORKSHOP}/value/mean": 0}}, "among its metrics"),
        ({"metrics": METRICS | {TRIES: 1}}, "played again"),
        ({"processes_left": 1}, "end with Gym"),
    ],
)
def test_the_nemo_rl_check_fails_on_each_fault_alone(fault, claim):
    (failed,) = (told for holds, told in nemo_rl_check.findings(SOUND | fault, "s") if not holds)
    assert claim in failed
