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


SOUND = {
    "train_rows": 24,
    "prompts_per_step": 24,
    "task_ids": ["a", "a", "b", "b"],
    "step": {"total_reward": [1, 1, 0.5, 0.5, 0], "mask_sample": [False] * 4 + [True]},
    "joined": {"mask_sample": [True, False], "reward/value": [0, 0.8], "reward/report": [0, 0.2]},
    "metrics": {"s_simple_agent/value/mean": 0.5, "s_simple_agent/report/mean": 1},
    "processes": 4,
    "processes_left": 0,
}


@pytest.mark.parametrize(
    ("fault", "claim"),
    [
        ({"prompts_per_step": 64}, "fill a step"),
        ({"task_ids": ["a", "b", "a", "b"]}, "equal rewards"),
        ({"step": SOUND["step"] | {"mask_sample": [False] * 5}}, "bad row"),
        ({"joined": SOUND["joined"] | {"reward/value": [0.8]}}, "joins the batch"),
        ({"metrics": {}}, "among its metrics"),
        ({"processes_left": 1}, "end with Gym"),
    ],
)
def test_the_nemo_rl_check_fails_on_each_fault_alone(fault, claim):
    (failed,) = (told for holds, told in nemo_rl_check.findings(SOUND | fault, "s") if not holds)
    assert claim in failed
