"""Plays an exported mix of two bundles through your checkout of NeMo RL, with no GPU. Only the model is scripted.

NeMo RL's own code loads the exported config and rows, starts its Gym actor and makes the batches. The exit status is 1
unless they are what training needs.
"""

import argparse
import json
import math
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import tomli_w

from broker.episodes import BrokerError
from examples.demo import console, ignore_stop_signals, keep_to_itself, run_until_stopped, step
from examples.policy import Call, Step, next_action
from examples.real_gym import Ground, prepared_ground
from examples.scripted_model import scripted_model
from examples.session import outlasting
from examples.stock import WORKSHOP
from gym_facade.export.names import Names
from gym_facade.retry.rule import TRIES

WEIGHTS = {"value": 0.8, "report": 0.2}
SHARES = {"workshop": 3, "guess": 1}

_GUESSES_REWARD = 0.25
_GUESS = f"""\
from broker.sources import Environment


class Guess(Environment):
    tasks = {{split: [{{"prompt": f"Guess {{split}} {{n}}."}} for n in range(3)] for split in ("train", "eval")}}

    def score(self, reply: str) -> float:
        return {_GUESSES_REWARD}
"""

_FIND_GYM = "import nemo_gym; print(nemo_gym.__version__, nemo_gym.PARENT_DIR, sep='\\n')"


def check(checkout: Path, venv: Path) -> None:
    require_checkout(checkout)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="episode-broker-nemo-rl-")))
        keep_to_itself(scratch)
        version, gym = find_gym(venv)
        # A release candidate runs only servers that are in its checkout.
        root = gym if (gym / "pyproject.toml").exists() else scratch
        server = root / "resources_servers" / f"mix_{secrets.token_hex(3)}"
        names = Names(server.name)
        for folder in (names.folder, names.agent_folder, names.environment_folder):
            stack.callback(shutil.rmtree, root / folder, ignore_errors=True)
        with step(f"Exporting two bundles for Gym {version}, for now into {server}"):
            export(server, version, scratch)
        with step("Starting Ray"):
            variables = {"PYTHONPATH": str(checkout), "PWD": str(checkout), "NEMO_GYM_EXTRA_ROOTS": str(root)}
            ground = stack.enter_context(prepared_ground(venv, variables | {"HF_DATASETS_CACHE": str(scratch)}))
        with step("Playing through NeMo RL's Gym actor"):
            found = play(checkout, server, ground)
        with step("Cleaning up"):
            ignore_stop_signals()
            stack.close()
    report(found, server.name)


def require_checkout(checkout: Path) -> None:
    actor = checkout / "nemo_rl/environments/nemo_gym.py"
    if not actor.is_file():
        raise BrokerError(f"{checkout} is not a checkout of NeMo RL. Run `make nemo-rl NEMO_RL=PATH`.")
    if "def set_tokenizer" not in actor.read_text(encoding="utf-8"):
        raise BrokerError("this check needs the Gym actor that NeMo RL has had since August 2026. Check out its main.")


def find_gym(venv: Path) -> tuple[str, Path]:
    """Its version, and the folder that holds its package."""
    python = venv / "bin/python"
    fix = "Run `uv sync --extra nemo_gym` in the checkout, or name an environment with NEMO_RL_VENV=PATH."
    if not python.exists():
        raise BrokerError(f"there is no {python}. {fix}")
    done = subprocess.run([python, "-P", "-c", _FIND_GYM], capture_output=True, text=True)
    if done.returncode:
        raise BrokerError(f"{python} cannot import nemo_gym. {fix}")
    version, folder = done.stdout.splitlines()[-2:]
    return version, Path(folder)


def export(server: Path, gym_version: str, scratch: Path) -> None:
    reward = ",".join(f"{name}={weight}" for name, weight in WEIGHTS.items())
    guess = scratch / "guess/guess.py"
    guess.parent.mkdir()
    guess.write_text(_GUESS)
    bundles = {"workshop": {"source": str(WORKSHOP), "reward": reward}, "guess": {"source": str(guess)}}
    config = scratch / f"{server.name}.toml"
    config.write_text(tomli_w.dumps({"bundles": {name: bundles[name] | {"weight": SHARES[name]} for name in SHARES}}))
    command = [
        Path(sys.executable).with_name("gym-facade"),
        "export",
        config,
        server.parents[1],
        f"--gym={gym_version}",
    ]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        raise BrokerError("the export failed. Its own error is above.")


def play(checkout: Path, server: Path, ground: Ground) -> dict:
    output = ground.scratch / "found.json"
    uv_cache = subprocess.check_output(["uv", "cache", "dir"], env=ground.environment, text=True).strip()
    settings = ground.settings | {"uv_cache_dir": uv_cache}
    with scripted_model(WorkerKiller(server, ground)) as model:
        command = [ground.venv / "bin/python", "-P", Path(__file__).with_name("nemo_rl_rollouts.py")]
        command += [f"--config={server / 'nemo_rl.yaml'}", f"--ray={ground.ray_address}"]
        command += [f"--model={model}", f"--output={output}"]
        command += [f"++env.nemo_gym.{key}={value}" for key, value in settings.items()]
        with ground.run("NeMo RL", command, checkout) as run:
            run.wait_for(output.exists)
            ours = {process for process in ground.ray.family() if works_in(process, server)}
            run.popen.stdin.close()
            run.wait_for(lambda: run.popen.poll() == 0)
    return json.loads(output.read_text()) | {"processes": len(ours), "processes_left": len(outlasting(ours))}


class WorkerKiller:
    """The scripted policy. It kills the server's workers once, as a task of the second batch gets to its last turn."""

    def __init__(self, server: Path, ground: Ground) -> None:
        self._server = server
        self._ground = ground
        self._prompts: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, prompt: str, history: Sequence[Step]) -> Call | str:
        if prompt.startswith("Guess"):
            return "Seven."
        with self._lock:
            if history and history[-1].tool == "end_turn" and prompt not in self._prompts:
                self._prompts.add(prompt)
                if len(self._prompts) == SHARES["workshop"] + 1:  # the others are in a batch whose metrics are not read
                    self._kill()
        return next_action(prompt, history)

    def _kill(self) -> None:
        for process in self._ground.ray.family():
            with suppress(psutil.Error):
                if works_in(process, self._server) and "broker.workers.child" in process.cmdline():
                    process.kill()


def works_in(process: psutil.Process, folder: Path) -> bool:
    with suppress(psutil.Error):
        return Path(process.cwd()) == folder
    return False


def findings(found: dict, server: str) -> Iterator[tuple[bool, str]]:
    agents = {bundle: Names(server, part=bundle).agent for bundle in SHARES}
    rows = len(found["train_agents"])
    prompts = found["prompts_per_step"]
    yield rows >= prompts, f"the config loads, and its {rows} rows fill a step of {prompts} prompts"

    counts = {bundle: found["train_agents"].count(agent) for bundle, agent in agents.items()}
    in_shares = all(counts[bundle] * sum(SHARES.values()) == rows * share for bundle, share in SHARES.items())
    yield in_shares, f"its dataset has the bundles at 3 to 1: {counts}"

    good = len(found["task_ids"])
    rewards = found["step"]["total_reward"]
    masks = found["step"]["mask_sample"]
    by_task = set(zip(found["task_ids"], rewards[:good], strict=True))
    equal = len(by_task) == len(set(found["task_ids"])) and len(set(rewards[:good])) > 1
    shown = ", ".join(f"{task} {reward:.3f}" for task, reward in sorted(by_task))
    yield equal and not any(masks[:good]), f"equal rows get equal rewards: {shown}"
    yield all(masks[good:]) and not any(rewards[good:]), "a bad row is masked"

    joined = found["joined"]
    whole = all(len(joined.get(f"reward/{name}", ())) == len(joined["mask_sample"]) for name in WEIGHTS)
    yield whole and set(joined["mask_sample"]) == {True, False}, "a wholly masked group joins the batch"

    of_guess = joined["reward/rest"].count(_GUESSES_REWARD)
    of_workshop = sum(value > 0 for value in joined["reward/report"])
    parts = zip(*(column for name, column in joined.items() if name.startswith("reward/")), strict=True)
    adds_up = all(
        math.isclose(sum(each), total, abs_tol=1e-6) for each, total in zip(parts, joined["total_reward"], strict=True)
    )
    at_3_to_1 = of_workshop == 3 * of_guess > 0
    yield at_3_to_1 and adds_up, "groups of both bundles join in one batch, at 3 to 1, with components that add up"

    means = {bundle: found["metrics"].get(f"{agent}/reward/mean", math.nan) for bundle, agent in agents.items()}
    shown = ", ".join(f"{bundle} {mean:.3f}" for bundle, mean in means.items())
    yield (
        means["guess"] == _GUESSES_REWARD < means["workshop"],
        f"each bundle has its own figures in validation: {shown}",
    )

    means = {name: found["metrics"].get(f"{agents['workshop']}/{name}/mean", math.nan) for name in WEIGHTS}
    shown = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
    yield all(mean > 0 for mean in means.values()), f"the scores are among its metrics: {shown}"

    tries = found["metrics"].get(f"{agents['workshop']}/{TRIES}/mean", math.nan)
    yield tries > 1, f"the rollouts of killed workers were played again: {TRIES} {tries:.2f}"

    started = found["processes"]
    yield started > 1 and not found["processes_left"], f"the server's {started} processes end with Gym"


def report(found: dict, server: str) -> None:
    results = list(findings(found, server))
    for holds, claim in results:
        console.print(f"[green]ok[/]      {claim}" if holds else f"[red]FAILED[/]  {claim}")
    if not all(holds for holds, _ in results):
        raise BrokerError(f"some checks failed. NeMo RL gave: {json.dumps(found)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="NeMo RL's checkout")
    parser.add_argument("--venv", help="an environment that can import it and nemo_gym (default: the checkout's .venv)")
    arguments = parser.parse_args()
    checkout = Path(os.path.expanduser(arguments.checkout)).resolve()
    venv = Path(os.path.expanduser(arguments.venv or checkout / ".venv")).resolve()
    run_until_stopped(lambda: check(checkout, venv))


if __name__ == "__main__":
    main()
