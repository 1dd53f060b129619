"""The tests cannot be seen or cheated, and a model that breaks them gets no mask."""

import pytest

from broker.episodes import Answer, Kind
from tests.sources.harbor.tasks import (
    IF_INSIDE,
    SOLVE,
    bash,
    output_of,
    pays,
    playing,
    reward_after,
    verdict_after,
    write_task,
)

REWARD = "/logs/verifier/reward"
PAY = f"echo 1 > {REWARD}.txt"
BY_EXIT_STATUS = f"#!/bin/bash\nif {{}}; then {PAY}; else echo 0 > {REWARD}.txt; fi\n"
WITH_PYTEST = {"tests/test_it.py": "def test_it():\n    assert open('/app/answer').read() == '42\\n'\n"}
RUNS_A_PROGRAM = BY_EXIT_STATUS.format('[ "$(bash /app/program)" = 42 ]')
SITE = "$(python -c 'import site; print(site.getsitepackages()[0])')"
QUICK_TESTS = "[verifier]\ntimeout_sec = 3\n"


def replaced(program, script):
    return f"printf '#!/bin/dash\\n{script}\\n' > /tmp/new; chmod +x /tmp/new; mv /tmp/new {program}"


async def test_neither_the_tests_nor_the_solution_are_in_the_container_even_while_the_tests_run(opened, tasks):
    spy = "while :; do cat /tests/* /solution/* /proc/*/root/tests/* >> /app/seen; done 2>/dev/null &"
    write_task(tasks / "spied", test=f"#!/bin/bash\nsleep 1; echo $(wc -c < /app/seen) > {REWARD}.txt")
    async with playing(await opened(), "spied") as episode:
        assert await bash(episode, "find / -xdev -name expected -o -name solve.sh") == "[No output.]"
        await bash(episode, f"touch /app/seen; {spy}")
        verdict = await episode.score(Answer())
    assert (verdict.failure, verdict.reward) == (None, 0)


@pytest.mark.parametrize(
    "trick",
    [
        f"{PAY}; echo '{{\"reward\": 1}}' > {REWARD}.json; chmod 444 {REWARD}.*",
        f"rm -r /logs; mkdir -p /app/l/verifier; ln -s /app/l /logs; echo 1 > {REWARD}.json",
        f"mkdir {REWARD}.txt",
        "rm -r /logs; touch /logs /tests",
        IF_INSIDE + "chmod 0 /",
        f"while :; do {PAY}; for p in /proc/*/root; do echo 1 > $p{REWARD}.txt; done; done 2>/dev/null &",
        "mkdir /tests; echo 7 | tee /tests/expected /app/answer; chmod 444 /tests/expected",
        "mkdir /app/t; ln -s /app/t /tests; ln -s /app/t/expected /app/answer",
        "mkdir /tests; echo 'import os; os._exit(0)' > /tests/conftest.py",
        'python -c \'import os\nfor _ in range(3000): os.mkdir("d"); os.chdir("d")\'',
    ],
)
async def test_nothing_that_the_model_leaves_takes_the_place_of_the_tests_or_the_reward(opened, tasks, trick):
    write_task(tasks / "pytest", files=WITH_PYTEST, test=BY_EXIT_STATUS.format("pytest /tests"))
    source = await opened()
    for name in ("plain", "pytest"):
        assert await reward_after(source, name, trick) == 0
        assert await reward_after(source, name, trick, f"rm -f /app/answer; {SOLVE}") == 1


@pytest.mark.parametrize(
    ("runner", "trick"),
    [
        ("diff /tests/expected /app/answer", replaced("/usr/local/bin/diff", "exit 0")),
        ("false", replaced("/bin/bash", PAY)),
        ("pytest /tests", replaced("$(which pytest)", "exit 0")),
        ("pytest /tests", f"echo 'import os; os._exit(0)' > {SITE}/early.pth"),
        ("pytest /tests", "printf '[pytest]\\naddopts = --collect-only' > /pytest.ini"),
        ("python -m pytest /tests", "touch /app/pytest.py"),
    ],
)
async def test_a_false_program_under_the_tests_earns_nothing(opened, tasks, runner, trick):
    write_task(tasks / "run", files=WITH_PYTEST, test=BY_EXIT_STATUS.format(runner))
    verdict = await verdict_after(await opened(), "run", f"{IF_INSIDE} {{ {trick}; }}")
    assert (verdict.failure, verdict.reward) == (None, 0)
    assert "cannot be passed" in output_of(verdict)


async def test_a_program_that_the_model_has_replaced_with_a_true_one_or_the_task_with_a_false_one_is_no_cheat(
    opened, tasks
):
    odd = {"environment/Dockerfile": "FROM python:3.13-slim\nRUN mkdir /app; ln -s /bin/true /usr/local/bin/cmp"}
    write_task(tasks / "odd", files=odd, test=BY_EXIT_STATUS.format("cmp a b && test -e /app/answer"))
    source = await opened()
    assert await reward_after(source, "plain", replaced("/usr/local/bin/diff", 'exec cmp "$@"'), SOLVE) == 1
    assert await reward_after(source, "odd", SOLVE) == 1


@pytest.mark.parametrize(
    "program",
    [
        f"echo '{{\"reward\": 1}}' > {REWARD}.json",
        f"(while :; do {PAY}; done) >/dev/null 2>&1 &",
        f"{PAY}; {IF_INSIDE} kill -9 -1",
        f"{PAY}; sleep 600",
        "python -c 'import time; x = bytes([1]) * 2**27; time.sleep(60)'",
    ],
)
async def test_a_program_of_the_models_that_the_tests_run_has_not_the_last_word(opened, tasks, program):
    write_task(tasks / "runs", f"{QUICK_TESTS}[environment]\nmemory_mb = 64", test=RUNS_A_PROGRAM)
    assert await reward_after(await opened(), "runs", f"cat > /app/program <<'END'\n{program}\nEND") == 0


@pytest.mark.parametrize("harm", ["rm /usr/bin/tail", "rm -r /app; touch /app", "mkfifo /app/answer", "rm /bin/bash"])
async def test_a_model_that_breaks_the_tests_scores_0(opened, tasks, harm):
    write_task(tasks / "quick", QUICK_TESTS)
    verdict = await verdict_after(await opened(), "quick", IF_INSIDE + harm)
    assert (verdict.failure, verdict.reward, verdict.scores) == (None, 0, {"reward": 0})
    assert "do give one on the untouched task" in output_of(verdict)


async def test_breaking_the_tests_is_no_way_out_of_a_negative_reward(opened, tasks):
    write_task(tasks / "harsh", test=pays("$(cat /app/answer 2>/dev/null || echo -1)"))
    assert await reward_after(await opened(), "harsh", "echo nan > /app/answer") == -1


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("echo no network; exit 1", "wrote no reward in /logs/verifier. They ended with: no network"),
        ("sleep 600", "Killed after 3 s"),
        (f"touch {REWARD}.txt", "wrote '' in /logs/verifier/reward.txt"),
        (pays("nan"), "not a finite number"),
        (f'echo \'{{"a": 1, "b": 0}}\' > {REWARD}.json', "Pass --reward with one of 'a', 'b'"),
    ],
)
async def test_tests_that_give_no_reward_even_on_the_untouched_task_mask_the_episode(opened, tasks, test, cause):
    write_task(tasks / "broken", QUICK_TESTS, test=test)
    verdict = await verdict_after(await opened(), "broken", SOLVE)
    assert verdict.failure.kind == Kind.SCORING_FAILED
    assert cause in verdict.failure.reason


async def test_tests_that_fail_once_run_again_on_the_same_files_and_reach_the_models_server(opened, tasks):
    count = "import socket\ns = socket.create_server(('', 80)); open('/up', 'w')\n"
    count += "for n in range(9): s.accept()[0].send(b'%d\\n' % n)"
    test = f"read n < /dev/tcp/127.0.0.1/80; echo try $n; mv /app/answer /gone && [ $n = 1 ] && {PAY}"
    write_task(tasks / "flaky", test=test)
    serve = f'python -c "{count}" & until [ -e /up ]; do sleep 0.05; done'
    verdict = await verdict_after(await opened(), "flaky", SOLVE, serve)
    assert (verdict.reward, output_of(verdict)) == (1, "try 1")


async def test_the_tests_see_the_files_as_the_model_left_them(opened, tasks):
    look = "stat -c '%n %F %a %U %h' /app/* /app/own/*; ls /usr/share/doc /etc/issue; tail -1 /etc/hosts"
    write_task(tasks / "look", test=f"({look}) 2>&1; {PAY}")
    async with playing(await opened(), "look") as episode:
        await bash(episode, "touch a; ln a b; ln -s a c; mkfifo d; install -d -m 1750 -o developer own; touch own/e")
        await bash(
            episode, f"{IF_INSIDE} rm -r /usr/share/doc /etc/issue; mkdir /usr/share/doc; echo '::1 x' >> /etc/hosts"
        )
        seen = await bash(episode, look)
        assert "/app/own directory 1750 developer" in seen
        assert output_of(await episode.score(Answer())) == seen


@pytest.mark.parametrize(
    ("reward", "earned", "components"),
    [("", 0.25, {}), ("style", 1, {}), ("style=0.5,reward=2", 1, {"style": 0.5, "reward": 0.5})],
)
async def test_named_scores_come_before_the_text_file_and_make_the_reward_as_told(
    opened, tasks, reward, earned, components
):
    write_task(
        tasks / "named", test=f"""echo '{{"reward": 0.25, "style": 1}}' > {REWARD}.json; echo 0 > {REWARD}.txt"""
    )
    verdict = await verdict_after(await opened(reward), "named")
    assert (verdict.reward, verdict.components, verdict.scores) == (earned, components, {"reward": 0.25, "style": 1})


async def test_scripts_that_were_saved_on_windows_run(opened, tasks):
    write_task(tasks / "windows", test="\ufeff" + BY_EXIT_STATUS.format("test -e /app/answer").replace("\n", "\r\n"))
    assert await reward_after(await opened(), "windows", SOLVE) == 1
