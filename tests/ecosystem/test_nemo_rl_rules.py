"""What NeMo RL relies on, as read from its source. `make nemo-rl` runs NeMo RL itself, from a checkout."""

import pytest

from tests import counting
from tests.stack import Rollout


@pytest.fixture
def facade(served):
    return served.facade


async def ending_in(session, facade, *actions, **fields):
    rollout = await Rollout(session, facade, counting.row(**fields)).seed()
    for action in actions:
        await rollout.call("act", action)
    return await rollout.verify()


def scoring(reward, **components):
    return {"do": "verdict", "verdict": {"reward": reward, "components": components}}


def flags(reply):
    return reply["mask_sample"], reply["instance_config"]["mask_sample"]


async def test_both_mask_flags_follow_the_verdict_whatever_the_row_brought(session, facade):
    for brought in (None, "text", {}, {"mask_sample": False}, {"mask_sample": True, "image": "a"}):
        scored = await ending_in(session, facade, instance_config=brought)
        masked = await ending_in(session, facade, {"do": "raise"}, instance_config=brought)
        assert (flags(scored), flags(masked)) == ((False, False), (True, True))
    assert scored["instance_config"]["image"] == masked["instance_config"]["image"] == "a"


async def test_the_reward_is_the_sum_of_its_components_masked_or_not(session, facade):
    stale = {"reward_components": {"from_the_row": 9}}
    scored = await ending_in(session, facade, scoring(0.75, a=1, b=-0.25), **stale)
    assert (scored["reward"], scored["reward_components"]) == (0.75, {"a": 1, "b": -0.25})
    assert "reward_components" not in await ending_in(session, facade, scoring(0.75), **stale)

    for actions in [(scoring(1, a=1), {"do": "raise"}), (scoring(1, a=0.5),), (scoring("nan", a=1),)]:
        masked = await ending_in(session, facade, *actions, **stale)
        assert flags(masked) == (True, True)
        assert masked["reward"] == sum(masked.get("reward_components", {}).values()) == 0


async def test_a_client_that_replaces_its_cookies_with_each_replys_keeps_its_episode(session, facade):
    rollout = await Rollout(session, facade).seed()
    routes = ["increment", "nothing", "verify", "seed_session", "aggregate_metrics", "reverify_mode", "mcp", "a/b", ""]
    for route in routes:
        for body in (b"{}", b"[", b"[1]"):
            assert (await rollout.post(route, body)).cookies, (route, body)
    verdict = await rollout.verify()
    assert (verdict["reward"], flags(verdict)) == (counting.reward_for(0, 1), (False, False))
