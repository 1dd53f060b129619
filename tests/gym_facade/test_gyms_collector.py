"""What Gym's own rollout collector makes of our replies. Only the agent between the two is ours."""

from types import SimpleNamespace

import orjson
import pytest
from nemo_gym import rollout_collection
from omegaconf import OmegaConf

from broker.episodes import Kind
from tests.counting import reward_for, row
from tests.stack import Rollout

GYM_CONFIG = {
    "agent": {"responses_api_agents": {"simple_agent": {}}},
    "environment": {"environment_servers": {"legacy_agent": {"agent_server": {"name": "agent"}}}},
}


class Agent:
    """Stands where the collector's client for Gym's servers does."""

    global_config_dict = OmegaConf.create(GYM_CONFIG)

    def __init__(self, session, facade):
        self._session = session
        self._facade = facade
        self.played = []

    async def post(self, server_name, url_path, json):
        if url_path == "/aggregate_metrics":
            return await self._session.post(self._facade.url + url_path, json=json.model_dump())
        self.played.append(json["index"])
        rollout = await Rollout(self._session, self._facade, json).seed()
        is_first_try_of_task_one = self.played.count(1) == json["index"] == 1
        await rollout.call("act", {"do": "raise" if is_first_try_of_task_one else "nothing"})
        body = json | {"response": {"output": []}}
        return await self._session.post(f"{self._facade.url}/verify", json=body, cookies=rollout.cookies)


def lines(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


async def test_a_resume_plays_the_masked_rollout_again_and_no_other(served, session, tmp_path, monkeypatch):
    agent = Agent(session, served.facade)
    monkeypatch.setattr(rollout_collection, "get_global_config_dict", lambda: agent.global_config_dict)
    monkeypatch.setattr(rollout_collection.RolloutCollectionHelper, "setup_server_client", lambda *_: agent)
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join(orjson.dumps(row(index)) for index in range(3)))

    async def collect(resume):
        config = rollout_collection.RolloutCollectionConfig(
            agent_name="agent",
            input_jsonl_fpath=str(tmp_path / "rows.jsonl"),
            output_jsonl_fpath=str(tmp_path / "out.jsonl"),
            resume_from_cache=resume,
            num_samples_in_parallel=1,
        )
        await rollout_collection.RolloutCollectionHelper().run_from_config(config)
        [metrics] = orjson.loads((tmp_path / "out_aggregate_metrics.json").read_bytes())
        rewards = {result["index"]: result["reward"] for result in lines(tmp_path / "out.jsonl")}
        return SimpleNamespace(rewards=rewards, key_metrics=metrics["key_metrics"])

    first = await collect(resume=False)
    [failure] = lines(tmp_path / "out_failures.jsonl")
    assert (failure["index"], failure["_ng_failure_class"]) == (1, Kind.ENVIRONMENT_ERROR)
    assert first.rewards.keys() == {0, 2}

    second = await collect(resume=True)
    assert agent.played[3:] == [1]
    assert second.rewards == {index: reward_for(index, 0) for index in range(3)}
    assert second.key_metrics["mean/reward"] == pytest.approx(reward_for(1, 0))
    assert not [name for name in second.key_metrics if "index" in name]
