"""Environments whose question is in the reset's observation. `plain_environments` serves them."""

import datetime
import itertools
import random
import time
import uuid
from enum import StrEnum
from typing import Any, Literal

from fastmcp import FastMCP
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

open_sessions = set()
steps = []


class Sum(Action):
    """The sum of the two numbers."""

    total: int


class Question(Observation):
    model_config = ConfigDict(extra="allow")
    numbers: list[int] = Field(default_factory=list)


def numbers_of(seed):
    return random.Random(seed).sample(range(1000), 2)


class Quiz(Environment):
    """Add two numbers. The right sum earns 1 and ends the episode, and a wrong one costs a quarter."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, scale=1, prize="1", error=None):
        if isinstance(seed, float):
            raise TypeError("a seed is an integer")
        open_sessions.add(id(self))
        self.numbers = [scale * number for number in self.draw(seed)]
        self.prize = float(prize)
        return Question(numbers=self.numbers, metadata={"error": error} if error else {}, **self.extras())

    def draw(self, seed):
        return numbers_of(seed)

    def extras(self):
        return {}

    def step(self, action, **_):
        steps.append(action)
        right = bool(self.numbers) and action.total == sum(self.numbers)
        reward = self.prize if right else -0.25
        copies = {"reward": reward, "parts": [{"step_reward": reward, "rule": "add"}]}
        return Question(numbers=self.numbers, reward=reward, done=right, last_reward=reward, metadata=copies)

    def close(self):
        self.numbers = []  # it goes on answering, and no answer is right
        open_sessions.discard(id(self))


class Unseeded(Quiz):
    def draw(self, seed):
        return numbers_of(None)


class InTurn(Quiz):
    dealt = itertools.cycle([1, 2])

    def draw(self, seed):
        return numbers_of(next(self.dealt))


class Constant(Quiz):
    def draw(self, seed):
        return [2, 3]


class WithId(Quiz):
    def extras(self):
        return {"episode_id": str(uuid.uuid4())}


class WithTime(Quiz):
    def extras(self):
        return {"began": int(time.time())}


class WithDate(Quiz):
    def extras(self):
        return {"day": str(datetime.date.today())}


class Unprompted(Quiz):
    """Its Task API lists tasks without prompts, and its reset needs one."""

    def list_splits(self):
        return ["train", "test"]

    def list_tasks(self, split):
        return [{"level": level} for level in range(3)]

    def reset(self, split, index):
        return super().reset(seed=f"{split}{index}")


class Prompted(Unprompted):
    def list_tasks(self, split):
        return [{"prompt": "Add the numbers."}]


class Unmade(Quiz):
    def __init__(self):
        raise KeyError("JUDGE_KEY")


class ToolQuiz(MCPEnvironment):
    """`Quiz` as an MCP environment, without a reward on the reset."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("quiz")

        @tools.tool
        def answer(total: int) -> str:
            """Gives the sum."""
            return "right" if total == sum(self.numbers) else "wrong"

        super().__init__(tools)

    def reset(self, seed=None, **_):
        open_sessions.add(id(self))
        self.numbers = numbers_of(seed)
        return Observation(metadata={"numbers": self.numbers})

    async def step_async(self, action, timeout_s=None):
        seen = await super().step_async(action)
        if isinstance(action, CallToolAction) and seen.error is None:
            seen.done = seen.result.data == "right"
            seen.reward = 1 if seen.done else -0.25
        return seen

    def _step_impl(self, action, **_):
        right = action.total == sum(self.numbers)
        return Observation(reward=int(right), done=True)

    def close(self):
        super().close()
        open_sessions.discard(id(self))


class OwnCall(CallToolAction):
    """With this as its action class, a server refuses the step that lists tools."""


class Observing(ToolQuiz):
    def __init__(self):
        super().__init__()
        self.mcp_server.tool(lambda: "the weather is fine", name="observe")


class OwnAnswers(ToolQuiz):
    async def step_async(self, action, timeout_s=None):
        if not isinstance(action, CallToolAction):
            return await super().step_async(action)
        return Question(reward=0, error="try again")


class Loose(Action):
    model_config = ConfigDict(extra="allow")
    type: str = "wait"
    total: int = 0


class CallLike(CallToolAction):
    total: int


class Undescribed(Sum):
    pencil: random.Random | None = None


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Piece(BaseModel):
    colour: Colour


class Judgement(BaseModel):
    word: str = "fair"

    @field_validator("word")
    @classmethod
    def is_a_word(cls, word):
        if not word:
            raise ValueError("the judge said nothing")
        return word


class Fussy(Action):
    """Each of its validators fails in another way."""

    piece: Piece
    square: int = 0
    word: str = ""
    anything: Any = None
    fault: Literal["", "observation", "metadata", "judge", "validator", "raise"] = ""

    @field_validator("word")
    @classmethod
    def check_word(cls, word):
        if word == "value":
            raise ValueError("no such word")
        if word == "type":
            raise TypeError("no such type")
        return word

    @model_validator(mode="after")
    def check_whole(self):
        if self.word == "whole":
            raise ValueError("the parts do not fit")
        if self.word == "custom":
            raise PydanticCustomError("unfit", "the parts do not match")
        return self


class Placed(Observation):
    square: Literal[0, 1] = 0


class Faulty(Environment):
    """Each step earns a half, unless its action asks for a fault of the environment's own."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self):
        self.worth = 0.5
        return Placed()

    def step(self, action):
        worth = self.worth
        steps.append(action)
        match action.fault:
            case "observation":
                return Placed(square=action.square)
            case "metadata":
                return Placed(metadata="none")
            case "judge":
                Judgement.model_validate_json("the judge is away")
            case "validator":
                Judgement(word="")
            case "raise":
                raise RuntimeError("the board caught fire")
        return Placed(reward=worth)


SERVED = [
    ("/quiz", Quiz, Sum, Question),
    ("/unseeded", Unseeded, Sum, Question),
    ("/in-turn", InTurn, Sum, Question),
    ("/constant", Constant, Sum, Question),
    ("/with-id", WithId, Sum, Question),
    ("/with-time", WithTime, Sum, Question),
    ("/with-date", WithDate, Sum, Question),
    ("/unprompted", Unprompted, Sum, Question),
    ("/prompted", Prompted, Sum, Question),
    ("/unmade", Unmade, Sum, Question),
    ("/loose", Quiz, Loose, Question),
    ("/call-like", Constant, CallLike, Question),
    ("/undescribed", Quiz, Undescribed, Question),
    ("/faulty", Faulty, Fussy, Placed),
    ("/tool-quiz", ToolQuiz, CallToolAction, CallToolObservation),
    ("/own-call", ToolQuiz, OwnCall, CallToolObservation),
    ("/both", ToolQuiz, Sum, Observation),
    ("/observing", Observing, CallToolAction, CallToolObservation),
    ("/own-answers", OwnAnswers, CallToolAction, Question),
]
EXPIRING = [("/expiring-quiz", Quiz, Sum, Question), ("/expiring-own-call", ToolQuiz, OwnCall, CallToolObservation)]
