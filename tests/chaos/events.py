"""What befalls any long training run: the broker is handed over, a trainer dies, and the bundle is changed.

The bundle is a copy of the counting environment. Each edition of it adds a larger bonus to the reward, so a reward
shows which edition gave it.
"""

import os
import signal
from pathlib import Path

from tests import counting
from tests.chaos.doomed_trainer import JOB
from tests.stack import until

JOB_TIMEOUT = 5
_BONUS_STEP = 100
_CONFIG = f"[jobs.{JOB}]\ncap = 8\n"
"""Half of the slots, which would be its share, would slow the run."""


class Events:
    def __init__(self, cluster):
        self.bonus = 0
        """That of the version which was reloaded last."""
        self._bonuses = {}
        self._scored_versions = set()
        self._cluster = cluster
        self._stack = cluster.stack
        self._module = self._stack.folder / "bundle" / "edition.py"
        self._module.parent.mkdir()
        self._edit(self.bonus)
        self._stack.environment["PYTHONPATH"] += f"{os.pathsep}{self._module.parent}"
        config = self._stack.folder / "broker.toml"
        config.write_text(_CONFIG)
        source = f"python:{self._module.stem}:Counting"
        self.serve = ["serve", source, f"--config={config}", "--hand-over", f"--job-timeout={JOB_TIMEOUT}"]
        """The broker's arguments."""

    def series(self):
        """They take turns: each hand-over starts `--job-timeout` again, and a broker that is away cannot reload."""
        return [self.hand_over, self.lose_trainer, self.change_bundle]

    async def _command(self, *arguments):
        code, output = await self._stack.run("episode-broker", *arguments, *self._cluster.dial_flags("admin"))
        assert code == 0, output

    async def _until(self, condition, what):
        """For what only rollouts bring about."""

        async def holds():
            return self._cluster.finished.is_set() or await condition()

        await until(holds, what)

    async def hand_over(self):
        broker = self._cluster.broker
        broker.signal(signal.SIGTERM)
        assert await broker.ended() == 0, broker.output
        await broker.start().listening()

    # The trainer

    async def lose_trainer(self):
        """Its episodes stay in the queue, through every later restart of the broker, until they are cancelled."""
        if self._cluster.inflicted["lose_trainer"] and "--replay" not in self._cluster.broker.command:
            # Without replay, the last trainer's queue would take the job's slots from this one.
            await until(self._cancels, "a cancel that no restart of the broker cuts short")
        trainer = self._stack.start("python", "-m", "tests.chaos.doomed_trainer", *self._cluster.dial_flags("client"))
        await until(lambda: "playing" in trainer.output, "the doomed trainer to play")
        await trainer.kill()

        async def only_queues():
            usage = await self._doomed_usage()
            return usage["queued"] and not any(usage["slots"].values())

        await self._until(only_queues, "the dead trainer's slots to go to others")

    async def _cancels(self):
        code, _ = await self._stack.run("episode-broker", "cancel", f"--job={JOB}", *self._cluster.dial_flags("admin"))
        return code == 0

    async def _doomed_usage(self):
        [bundle] = (await self._cluster.status())["bundles"]
        [usage] = [job["usage"] for job in bundle["jobs"] if job["name"] == JOB]
        return usage

    async def cancel_dead_trainers(self):
        await self._command("cancel", f"--job={JOB}")
        [bundle] = (await self._cluster.status())["bundles"]
        assert not [job for job in bundle["jobs"] if job["name"] == JOB and job["usage"]["queued"]]

    # The bundle

    async def change_bundle(self):
        bonus = self.bonus + _BONUS_STEP
        self._edit(bonus)
        await self._command("reload")
        self.bonus = bonus
        version = await self.note_version()

        async def is_scored():
            return version in self._scored_versions

        await self._until(is_scored, "a reward from the new version")

    def _edit(self, bonus):
        original = Path(counting.__file__).read_text()
        self._module.write_text(original.replace("return count + ", f"return {bonus} + count + "))

    async def note_version(self):
        """Learns the name of the newest edition from the broker's status, and so apart from any reply."""
        [bundle] = (await self._cluster.status())["bundles"]
        assert bundle["version"] not in self._bonuses, "the version is not new"
        self._bonuses[bundle["version"]] = self.bonus
        return bundle["version"]

    async def bonus_of(self, version):
        """A reply may name a version before `reload` has returned."""
        await until(lambda: version in self._bonuses, f'a reload that makes version "{version}"')
        self._scored_versions.add(version)
        return self._bonuses[version]
