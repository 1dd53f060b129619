"""A task is played as its task.toml says."""

import asyncio

import pytest

from broker.episodes import Answer, EpisodeFailed, Kind, Task
from tests.sources.harbor.tasks import DOCKERFILE, PAY_ANSWER, bash, output_of, playing, write_task

FULL_ELSEWHERE = "rm -r /app; ln -s /dev/shm /app; cat /dev/zero > /app/filler"
SAYS = "echo $(id -un) $PWD $ALL ${TESTS-unset} $(grep -c eth0 /proc/net/dev)"


def write_steps(folder, toml="", files=(), second=""):
    """Each of three steps pays what the model has written in /app/answer."""
    steps = f'[[steps]]\nname = "a"\nmin_reward = 0.5\n[[steps]]\nname = "b"\n{second}\n[[steps]]\nname = "c"\n'
    own = {f"steps/{name}/instruction.md": f"Do {name}." for name in "abc"}
    return write_task(folder, toml + steps, {"instruction.md": None, **own, **dict(files)}, PAY_ANSWER)


async def end_turn(episode):
    return await episode.call("end_turn", b"{}")


@pytest.mark.parametrize(
    ("agent", "verifier", "flag", "interfaces"),
    [
        ("no-network", "public", "public", "01"),
        ("public", "no-network", "public", "10"),
        ("public", "public", "none", "00"),
    ],
)
async def test_each_phase_has_its_user_variables_and_network(
    opened, tasks, monkeypatch, agent, verifier, flag, interfaces
):
    monkeypatch.setenv("OF_THE_HOST", "host's")
    toml = f"""
        environment = {{workdir = "/srv/new", env = {{ALL = "${{OF_THE_HOST}}"}}}}
        agent = {{user = "developer", network_mode = "{agent}"}}
        verifier = {{user = 65534, network_mode = "{verifier}", env = {{TESTS = "${{NOT_SET:-secret}}"}}}}
    """
    write_task(tasks / "phases", toml, test=f"{SAYS}; echo 0 > /logs/verifier/reward.txt")
    async with playing(await opened(network=flag), "phases") as episode:
        assert await bash(episode, f"sleep 600 & {SAYS}") == f"developer /srv/new host's unset {interfaces[0]}"
        assert output_of(await episode.score(Answer())) == f"nobody /srv/new host's secret {interfaces[1]}"


async def test_a_ready_image_beats_a_dockerfile_and_without_one_gets_the_environments_files(opened, tasks):
    toml = '[environment]\ndocker_image = "debian:bookworm-slim"\nworkdir = "/app"'
    write_task(tasks / "both", toml, {"environment/Dockerfile": "FROM nothing", "environment/data/a": "a"})
    write_task(tasks / "ready", toml, {"environment/Dockerfile": None, "environment/data/a": "a"})
    source = await opened()
    async with playing(source, "both") as both, playing(source, "ready") as ready:
        assert [await bash(each, "find . -type f") for each in (both, ready)] == ["[No output.]", "./data/a"]


async def test_the_entrypoint_runs_and_the_model_begins_once_the_healthcheck_passes(opened, tasks):
    entrypoint = 'ENTRYPOINT ["bash", "-c", "sleep 0.3; touch /up; exec \\"$@\\"", "-"]'
    check = "[environment.healthcheck]\ncommand = 'test -e /up'\nstart_period_sec = 60\nstart_interval_sec = 0.05\n"
    write_task(tasks / "served", check + "retries = 1", {"environment/Dockerfile": DOCKERFILE + entrypoint})
    async with playing(await opened(), "served") as episode:
        assert await bash(episode, "ls /up") == "/up"


@pytest.mark.parametrize(
    ("toml", "step", "cause"),
    [
        ("", "RUN echo no disk; false", "unfit/environment/Dockerfile: its build failed at STEP 4/4"),
        ("environment.build_timeout_sec = 3", "RUN sleep 600", "its build took over 3 s"),
        ("", "RUN rm /bin/bash", "needs bash"),
        ("agent.user = 'absent'", "", 'no user "absent"'),
        ("environment.healthcheck = {command = 'echo down; false', interval_sec = 0}", "", "status 1: down"),
    ],
)
async def test_a_task_that_cannot_be_started_fails_its_deploys_with_the_cause(opened, tasks, toml, step, cause):
    write_task(tasks / "unfit", toml, {"environment/Dockerfile": DOCKERFILE + step})
    source = await opened()
    failures = await asyncio.gather(*(source.start(Task("all", 1)) for _ in range(3)), return_exceptions=True)
    assert [(each.failure.kind, cause in each.failure.reason) for each in failures] == [(Kind.DEPLOY_FAILED, True)] * 3


@pytest.mark.parametrize(("strategy", "reward"), [("mean", 0.5), ("final", 0.25)])
async def test_steps_are_turns_in_one_container_and_the_reward_is_their_mean_or_the_last(
    opened, tasks, strategy, reward
):
    files = {
        "steps/b/workdir/given": "given",
        "steps/b/workdir/setup.sh": 'cp given set-up; rm -- "$0"',
        "steps/b/tests/test.sh": "cat /tests/expected; touch /app/of-the-tests; echo 0.25 > /logs/verifier/reward.txt",
    }
    write_steps(tasks / "steps", f'multi_step_reward_strategy = "{strategy}"\n', files)
    async with playing(await opened(), "steps") as episode:
        await bash(episode, "kept=yes; echo 1 > answer")
        assert (await end_turn(episode)).text == "Do b."
        assert await bash(episode, "echo $kept * /tests/* /logs/verifier/*") == (
            "yes answer given set-up /tests/* /logs/verifier/*"
        )
        assert (await end_turn(episode)).text == "Do c."
        assert await bash(episode, "echo 0.25 > answer; ls") == "answer\ngiven\nset-up"
        assert (await end_turn(episode)).done
        assert (await episode.call("bash", b'{"command": "echo 1 > answer"}')).done
        assert (await episode.score(Answer())).reward == reward


@pytest.mark.parametrize(("answer", "is_over"), [(0.25, True), (0.5, False)])
async def test_no_step_follows_one_below_its_min_reward(opened, tasks, answer, is_over):
    write_steps(tasks / "steps", files={"steps/c/tests/test.sh": "echo 2 > /logs/verifier/reward.txt"})
    async with playing(await opened(), "steps") as episode:
        await bash(episode, f"echo {answer} > answer")
        assert (await end_turn(episode)).done == is_over
        assert (await episode.score(Answer())).reward == (0.25 if is_over else 1)


@pytest.mark.parametrize("harm", ["true", "touch needed; mkdir given", "touch needed; rm /bin/cp", FULL_ELSEWHERE])
async def test_a_step_that_only_the_models_work_keeps_from_being_set_up_scores_0(opened, tasks, harm):
    files = {
        "steps/a/solution/solve.sh": "touch needed",
        "steps/b/workdir/given": "given",
        "steps/a/tests/test.sh": "echo 1 > /logs/verifier/reward.txt",
        "steps/b/workdir/setup.sh": "cp given x",
    }
    write_steps(tasks / "steps", files=files, second="healthcheck = {command = 'test -e needed', retries = 1}")
    async with playing(await opened(), "steps") as episode:
        await bash(episode, f"echo 1 > answer; {harm}")
        verdict = await episode.score(Answer())
    assert (verdict.failure, verdict.reward) == (None, 0.5)


async def test_a_step_that_cannot_be_set_up_at_all_masks_the_episode(opened, tasks):
    write_steps(tasks / "steps", files={"steps/b/workdir/setup.sh": "echo no index; exit 2"})
    async with playing(await opened(), "steps") as episode:
        await bash(episode, "echo 1 > answer")
        with pytest.raises(
            EpisodeFailed, match=r"even without the model's work, its setup\.sh ended with status 2: no"
        ):
            await end_turn(episode)
