"""What `episode-broker eval` can be told."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from broker.client.options import DialOptions
from broker.console.options import Address, Count, File, Name, Positive, Seconds, option
from broker.episodes import DEFAULT_MAX_STEPS
from broker.evaluation.problems import DEFAULT_SEEDS
from broker.settings.options import SourceOptions


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
        raise ValueError("it must be such as http://localhost:8000/v1")
    return url.rstrip("/").removesuffix("/chat/completions")


class EvalOptions(SourceOptions, DialOptions):
    model: str = option("", "NAME", "the model, as its server names it")
    base_url: Annotated[str, AfterValidator(_check_url)] = option(
        "", "URL", "an OpenAI-compatible chat server, whose key is in OPENAI_API_KEY"
    )
    split: str = option("", "NAME", "the split to play (default: the first)")
    tasks: Positive | None = option(
        None,
        "N",
        f"play only the first N (default: all, or {DEFAULT_SEEDS} seeds of an OpenEnv server that lists none)",
    )
    rows: File | None = option(None, "FILE", "play these rows, as for a Gym server")
    repeats: Positive = option(1, "N", "rollouts of each task")
    out: File | None = option(None, "FILE", "write the rollouts here, and play only those that it lacks")
    show: bool = option(False, "", "print rollouts as they play, one at a time")
    concurrency: Positive = option(32, "N", "rollouts at once")
    max_steps: Positive | None = option(
        None,
        "N",
        f"most calls of the model in a rollout (default: from the tasks' max_turns, else {DEFAULT_MAX_STEPS})",
    )
    max_tokens: Positive | None = option(None, "N", "most tokens in one of the model's turns")
    temperature: Annotated[float, Field(ge=0)] | None = option(None, "T", "for sampling (default: the server's)")
    model_timeout: Seconds = option(600.0, "S", "a request to the model that takes this long has failed")
    model_retries: Count = option(5, "N", "further tries of a request that has failed, before its rollout is masked")
    pass_reward: float = option(1.0, "R", "the least reward that passes, for pass@k")
    broker: Address = option("", "HOST:PORT", "join this broker (default: start one)")
    job: Name = option("eval", "NAME", "the job's name there")
