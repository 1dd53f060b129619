"""`make demo`, on fewer tasks."""

import re
import signal

import psutil
import pytest

from broker.episodes import BrokerError
from examples import demo
from tests.stack import is_running, until


def start_demo(stack, *arguments):
    (stack.folder / "tmp").mkdir()
    return stack.start("python", "-u", "-m", "examples.demo", *arguments, env={"TMPDIR": str(stack.folder / "tmp")})


def test_the_demo_prints_a_table_of_rewards_and_cleans_up(stack):
    process = start_demo(stack, "--tasks=2")
    assert process.popen.wait() == 0, process.output
    assert re.findall(r"(day-\d+)\W+\d+\W+0\.\d{3}", process.output) == ["day-00", "day-01"]
    assert "2 scored, 0 masked" in process.output
    assert not list((stack.folder / "tmp").iterdir())


async def test_ctrl_c_ends_all_that_the_demo_started(stack):
    process = start_demo(stack)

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
