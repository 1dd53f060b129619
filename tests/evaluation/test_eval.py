"""`episode-broker eval` and `init`, as users run them."""

import asyncio
import json
import re
import shlex
import shutil
import signal
from collections import Counter

import psutil
import pytest
from aiohttp import web

from broker.episodes import Kind
from examples.ports import free_port
from tests.evaluation.chat import by_policy, chat_server, completion, eval_of, lines_of, refusal, tries_for
from tests.sources.classes.plays import GUESS
from tests.stack import ROOT, is_running, status, until
from tests.upstreams import GYM_COUNTER, gym_data

KEY = {"OPENAI_API_KEY": "sk-the-secret"}


async def bisecting(body, _):
    return by_policy(body)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs/rollouts.jsonl"


def calling(arguments, **more):
    return completion(tool_calls=[{"function": {"name": "guess", "arguments": arguments}}], **more)


async def test_its_file_is_read_by_episodes_and_by_gym_and_a_second_run_plays_only_what_is_missing(stack, out):
    asked = []

    async def answer(body, headers):
        asked.append((headers["Authorization"], body["temperature"]))
        return by_policy(body)

    async with chat_server(answer) as url:
        command = eval_of(GUESS, url, f"--out={out}", "--temperature=0.5")
        code, output = await stack.run(*command, "--tasks=2", "--show", "--concurrency=1", env=KEY)
        assert code == 0 and 'model   guess({"number": 49})\ntool    lower\n' in output, output
        out.write_bytes(out.read_bytes() + out.read_bytes()[:200])  # as a kill may leave it
        code, output = await stack.run(*command, "--tasks=3", "--repeats=2", env=KEY)

    assert code == 0 and "6 scored on 3 tasks, 0 masked" in output and "3 of 3 tasks teach nothing" in output, output
    assert "none was ever called" not in output
    steps = 2 * sum(tries_for(secret) + 1 for secret in range(3))
    assert asked == [("Bearer sk-the-secret", 0.5)] * steps and f"{10 * steps} read, {2 * steps} written" in output
    assert [line["reward"] for line in lines_of(out)] == [1 / tries_for(secret) for secret in (0, 0, 1, 1, 2, 2)]

    for number in (1, 6):
        code, shown = await stack.run("episode-broker", "episodes", f"{out}:{number}")
        assert code == 0 and "Found." in shown and "But the trainer" not in shown, shown
    code, output = await stack.run("gym", "eval", "profile", "--inputs", out, "--rollouts", out, cwd=stack.folder)
    assert code == 0, output
    [agent] = json.loads(out.with_name("rollouts_agent_metrics.json").read_text())
    assert agent["mean/reward"] == pytest.approx(sum(1 / tries_for(secret) for secret in range(3)) / 3)

    from nemo_gym.base_resources_server import BaseVerifyResponse

    assert BaseVerifyResponse.model_validate(lines_of(out)[0]).response.output[-1].content[0].text == "Found."


async def test_a_file_of_another_run_is_refused_and_left_as_it_is(stack, out, tmp_path):
    source = tmp_path / "env/guess.py"
    source.parent.mkdir()
    source.write_text(GUESS.read_text().replace('{"train":', '{"eval": [{"prompt": "?", "secret": 5}], "train":'))
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    async with chat_server(bisecting) as url:
        command = eval_of(source, url, f"--out={out}")
        assert (await stack.run(*command))[0] == 0
        before = out.read_bytes()

        async def refused(*flags):
            code, output = await stack.run(*command, *flags)
            assert code == 1 and out.read_bytes() == before
            return output

        assert 'played by the model "scripted"' in await refused("--model=other")
        assert "other tasks" in await refused("--split=train")
        assert "notes.txt:1 is not JSON" in await refused(f"--out={notes}") and notes.read_text() == "mine"
        source.write_text(source.read_text().replace("1 / self.tries", "1"))
        assert "another version" in await refused()


async def test_ctrl_c_loses_nothing_that_had_ended_and_leaves_nothing_running(stack, out):
    replies = Counter()

    async def answer(body, _):
        answered = by_policy(body)
        if answered["choices"][0]["message"]["content"]:
            replies.update("n")
            if 5 < replies["n"] <= 20:
                await asyncio.Event().wait()
        return answered

    async with chat_server(answer) as url:
        command = eval_of(GUESS, url, f"--out={out}", "--tasks=20")
        run = stack.start(*command)
        await until(lambda: replies["n"] == 20 and out.read_text().count("\n") == 5, "five rollouts")
        assert "another run is writing" in (await stack.run(*command))[1]
        started = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
        run.signal(signal.SIGINT)
        assert await run.ended() == 130 and "5 scored on 5 tasks, 0 masked" in run.output
        await until(lambda: not any(map(is_running, started)), "the end of its broker")
        as_an_editor_saves_it = b"\xef\xbb\xbf" + out.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip()
        out.write_bytes(as_an_editor_saves_it)
        assert (await stack.run(*command))[0] == 0
    assert [line["reward"] for line in lines_of(out)] == [1 / tries_for(secret) for secret in range(20)]
    assert replies["n"] == 35


async def test_a_servers_error_is_tried_again_then_masked_and_the_key_is_never_written(stack, out):
    faults = (
        [None] * (tries_for(0) + 1) + [503] + [None] * (tries_for(1) + 1) + [None, 500, 500, 500, 400, "html", "abort"]
    )

    async def answer(body, headers):
        match faults.pop(0) if faults else None:
            case None:
                return by_policy(body)
            case "html":
                return web.Response(text="<html>")
            case "abort":
                return completion("abort", content="")
            case code:
                return refusal(code, f"sorry, {headers['Authorization']}")

    async with chat_server(answer) as url:
        command = eval_of(GUESS, url, f"--out={out}", "--tasks=6", "--concurrency=1", "--model-retries=2")
        code, output = await stack.run(*command, env=KEY)
        assert code == 0 and f"masked   4 as {Kind.MODEL_ERROR}, such as: the model server answered 500" in output
        assert [line["index"] for line in lines_of(out)] == [0, 1]
        masked = out.with_name("rollouts_failures.jsonl")
        assert [(line["index"], line["mask_sample"]) for line in lines_of(masked)] == [(n, True) for n in range(2, 6)]
        _, shown = await stack.run("episode-broker", "episodes", f"{masked}:1")
        assert f"masked   {Kind.MODEL_ERROR}" in shown
        assert "6 scored on 6 tasks, 0 masked" in (await stack.run(*command, env=KEY))[1]
    assert not [path for path in stack.folder.rglob("*") if path.is_file() and b"the-secret" in path.read_bytes()]


@pytest.mark.parametrize(
    ("second", "flags", "reward", "last"),
    [
        (lambda: refusal(400, "This model's maximum context length is 8 tokens."), [], 1, "message"),
        (lambda: refusal(400, "the request exceeds the available context size"), [], 1, "message"),
        (lambda: calling('{"number": 0}', finish_reason="length"), [], 1, "function_call"),
        (lambda: calling({"number": 0}), ["--max-steps=4"], 1 / 4, "function_call_output"),
        (lambda: calling('{"number": '), ["--max-steps=4"], 1, "function_call_output"),
    ],
    ids=["vLLM's context", "llama.cpp's context", "a turn that is cut off", "steps", "bad JSON"],
)
async def test_a_rollout_that_runs_out_is_scored_as_under_gym(stack, out, second, flags, reward, last):
    async def answer(body, _):
        for message in body["messages"]:
            for call in message.get("tool_calls", ()):
                json.loads(call["function"]["arguments"])  # as vLLM does
        return calling('{"number": 0}') if len(body["messages"]) == 1 else second()

    async with chat_server(answer) as url:
        code, output = await stack.run(*eval_of(GUESS, url, f"--out={out}", "--tasks=1", *flags))
    [line] = lines_of(out)
    assert (code, line["reward"], line["response"]["output"][-1]["type"]) == (0, reward, last)
    assert "1 ran out of steps or context" in output


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda: refusal(401, "Incorrect key sk-the-secret"), 'Incorrect key [the key]"}}. Check OPENAI_API_KEY'),
        (lambda: refusal(404, "The model `scripted` does not exist."), 'does not exist."}}. Check --model'),
        (lambda: refusal(400, "Unsupported parameter: 'max_tokens'"), "has taken no request, and answered 400"),
        (lambda: web.Response(text="<html>"), "gave no chat completion: <html>"),
    ],
)
async def test_a_wrong_key_model_or_request_stops_the_run_at_once(stack, answer, said):
    asked = []

    async def refuse(*_):
        asked.append(1)
        return answer()

    async with chat_server(refuse) as url:
        code, output = await stack.run(*eval_of(GUESS, url, "--concurrency=4"), env=KEY)
    assert code == 1 and said in output.splitlines()[-1] and len(asked) <= 8, output
    assert "reward " not in output


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--base-url=http://me:password@127.0.0.1:{closed}/v1"], "no model server answers at 127.0.0.1:"),
        (["--base-url=localhost:8000"], "it must be such as http://localhost:8000/v1"),
        (["--base-url={url}/wrong"], "answered 404"),
        (["--model="], "say which model plays"),
        (["--split=test"], 'no split "test". It has: train'),
        (["--broker=127.0.0.1:{closed}", "--network=none"], "--network=none would have no effect"),
    ],
)
async def test_a_slip_is_refused_in_one_line(stack, flags, said):
    async with chat_server(bisecting) as url:
        given = [flag.format(url=url, closed=free_port()) for flag in flags]
        code, output = await stack.run(*eval_of(GUESS, url, *given))
    assert code == 1 and said in output and output.count("\n") == 1 and "password" not in output, output


async def test_it_joins_a_running_broker_as_a_job(stack):
    broker = await stack.broker("--capacity=2", source=GUESS)
    async with chat_server(bisecting) as url:
        code, output = await stack.run(*eval_of("guess", url, f"--broker={broker.address}", "--job=mine", "--tasks=9"))
    assert code == 0 and "9 scored on 9 tasks, 0 masked" in output, output
    assert [job["name"] for each in (await status(broker))["bundles"] for job in each["jobs"]] == ["mine"]


async def test_the_manuals_rollout_in_curl_earns_its_reward(stack):
    [script] = re.findall(r"(?s)```sh\n([^`]*curl .*?)```", (ROOT / "docs/clients.md").read_text())
    facade = await stack.facade(await stack.broker(source=GUESS))
    assert (await stack.run("gym-facade", "export", GUESS, stack.folder / "gym"))[0] == 0
    script = script.replace("127.0.0.1:7401", facade.url.removeprefix("http://"))
    code, output = await stack.run(
        shutil.which("bash"), "-ec", script, cwd=stack.folder, env={"HOME": str(stack.folder)}
    )
    assert code == 0 and output.startswith("{}right{") and output.endswith('"reward":1.0}'), output


async def test_a_gym_server_plays_from_its_rows_and_thoughts_are_no_part_of_the_reply(
    stack, gym_counter, out, tmp_path
):
    row = gym_data(GYM_COUNTER)[0]
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    needed = json.dumps({"count": row["expected_count"] - row["initial_count"]})

    async def answer(body, _):
        if body["messages"][-1]["role"] == "tool":
            return completion(content="<think>Hm.</think>\nDone.")
        return completion(tool_calls=[{"id": "a", "function": {"name": "increment_counter", "arguments": needed}}])

    async with chat_server(answer) as url:
        command = eval_of(f"gym+{gym_counter.url}", url)
        assert "Give its rows with --rows" in (await stack.run(*command))[1]
        code, _ = await stack.run(*command, f"--rows={tmp_path / 'rows.jsonl'}", f"--out={out}")
    [line] = lines_of(out)
    *_, thought, reply = line["response"]["output"]
    assert (code, line["reward"], thought["summary"][0]["text"], reply["content"][0]["text"]) == (0, 1, "Hm.", "Done.")


async def test_a_thousand_rollouts_go_at_once_and_memory_does_not_grow_with_those_that_have_ended(stack):
    at_once, waves = 1000, 16
    everybody = asyncio.Barrier(at_once)
    sizes = []

    async def answer(body, _):
        if await everybody.wait() == 0:
            sizes.append(psutil.Process(run.pid).memory_info().rss)
        return completion(content=f"{len(sizes)} " * 10_000)

    async with chat_server(answer) as url:
        flags = f"--concurrency={at_once}", f"--repeats={at_once * waves // 100}", f"--out={stack.folder / 'out'}"
        run = stack.start(*eval_of(GUESS, url, *flags))
        assert await run.ended(600) == 0 and "16,000 scored on 100 tasks, 0 masked" in run.output, run.output
    text_of_one_wave = at_once * 20_000
    # Uncollected garbage moves the size by two or three waves' text. A leak would add eight between these.
    assert len(sizes) == waves and min(sizes[-4:]) - max(sizes[:5]) < 2 * text_of_one_wave, sizes


@pytest.mark.parametrize("kind", ["python", "harbor", "bundle"])
async def test_init_writes_a_starter_whose_next_commands_work(container_cache, stack, kind):
    init = "episode-broker", "init", "my env", f"--kind={kind}"
    code, output = await stack.run(*init, cwd=stack.folder)
    check, evaluate = (shlex.split(line) for line in output.splitlines()[-2:])
    code, output = await stack.run(*check, *["--all"] * (kind == "harbor"), cwd=stack.folder, patience=600)
    assert code == 0, output

    async def gives_up(*_):
        return completion(content="No.")

    async with chat_server(gives_up) as url:
        code, output = await stack.run(*evaluate[:-1], url, "--tasks=1", cwd=stack.folder)
    assert code == 0 and "1 scored on 1 task, 0 masked\nreward   0\n" in output and "none was ever called" in output, (
        output
    )
    code, output = await stack.run(*init, cwd=stack.folder)
    assert code == 1 and "exists, so nothing was written" in output
