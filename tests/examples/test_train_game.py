"""The task that `make train` plays, and the bound that a trained model must pass."""

import json
from fractions import Fraction
from itertools import product

import pytest

from broker.episodes import Answer
from broker.sources import BadArguments
from broker.sources.compliance import CHECKS, run_check
from examples.train.game import BLIND_BEST, GUESS, GUESSES, HIGHER, LOWER, NUMBERS, RIGHT, Game, Guess


def arguments(number):
    return json.dumps({"number": number}).encode()


async def guess(game, number):
    return await game.call(GUESS.name, arguments(number))


async def reward_of(game):
    return (await game.score(Answer())).reward


async def mean_reward(play):
    source = Guess()
    tasks = (await source.open()).tasks
    total = Fraction()
    for task in tasks:
        game = await source.start(task)
        await play(game)
        total += Fraction(await reward_of(game))
    return total / len(tasks)


@pytest.mark.parametrize("check", CHECKS)
async def test_the_game_is_compliant(check):
    await run_check(check, Guess())


async def test_a_hint_says_where_the_secret_is():
    game = Game(5)
    assert [(await guess(game, number)).text for number in (3, 6, 5)] == [HIGHER, LOWER, RIGHT]
    assert await reward_of(game) == 1


async def test_a_guess_too_many_is_refused_and_earns_nothing():
    game = Game(5)
    for _ in range(GUESSES):
        await guess(game, 0)
    assert (await guess(game, 5)).is_error
    assert await reward_of(game) == 0


@pytest.mark.parametrize("number", ["1", True, 1.5, None])
async def test_a_guess_must_be_an_integer(number):
    with pytest.raises(BadArguments):
        await guess(Game(1), number)


async def test_no_prompt_gives_its_secret_away():
    tasks = (await Guess().open()).tasks
    assert len({(task.system_prompt, task.prompt) for task in tasks}) == 1


async def test_no_fixed_guesses_beat_the_blind_bound_and_some_reach_it():
    """A blind policy that draws its guesses at random is a mixture of these, so it does no better."""

    def blindly(numbers):
        async def play(game):
            for number in numbers:
                await guess(game, number)

        return play

    plans = [plan for length in range(GUESSES + 2) for plan in product(NUMBERS, repeat=length)]
    assert max([await mean_reward(blindly(plan)) for plan in plans]) == BLIND_BEST


async def test_halving_the_range_wins_seven_tasks_of_eight():
    async def halve(game):
        left = NUMBERS
        while left:
            middle = len(left) // 2
            hint = (await guess(game, left[middle])).text
            left = {HIGHER: left[middle + 1 :], LOWER: left[:middle]}.get(hint)

    assert await mean_reward(halve) == Fraction(7, 8)
