import json

from broker.client import Client
from broker.episodes import MAX_BODY_BYTES
from broker.workers.validation.tasks import validate_task
from tests import library
from tests.counting import reward_for, row
from tests.proxy import Proxy
from tests.stack import Rollout, until, workers

TASKS = 28_000
"""Over 80 MiB, which is more than a message."""


async def test_a_catalog_past_the_size_of_a_message_is_served_and_exported(stack, session):
    broker = await stack.broker("--workers=2", source=library.SOURCE, env=library.sized(TASKS))
    last = TASKS - 1
    verdict = await Rollout(session, await stack.facade(broker), row(last, split="train")).count_to(1)
    assert verdict["reward"] == reward_for(last, 1)

    code, output = await stack.run("gym-facade", "export", library.SOURCE, stack.folder, f"--broker={broker.address}")
    assert code == 0, output
    with (stack.folder / "resources_servers/Library/data/train.jsonl").open() as rows:
        prompts = [json.loads(line)["responses_create_params"]["input"][0]["content"] for line in rows]
    assert prompts == [library.task(index).prompt for index in range(TASKS)]

    async def both_are_ready():
        return len(await workers(broker, "ready")) == 2

    await until(both_are_ready, "the second worker, whose pages repeat the first's")
    assert "lost" not in broker.output


async def test_a_catalog_that_is_cut_on_its_way_arrives_whole(stack):
    broker = await stack.broker("--workers=0", source=library.SOURCE)
    async with Proxy(broker) as proxy:
        proxy.rate = 4_000_000
        stack.worker(proxy, env=library.sized(4000))
        await until(lambda: proxy.passed["up"] > 3_000_000)
        proxy.cut()
        proxy.rate = None
        await until(lambda: workers(broker, "ready"))
        _, catalog = await Client(broker.address).describe()
    assert list(catalog.tasks) == [validate_task(library.task(index)) for index in range(4000)]


async def test_a_task_past_the_limit_is_refused_at_start_up_by_name(stack):
    environment = library.sized(1, MAX_BODY_BYTES)
    code, output = await stack.run("episode-broker", "serve", library.SOURCE, "--listen=127.0.0.1:0", env=environment)
    assert code == 1
    assert f"task train[0] of {library.SOURCE} takes over 64 MiB" in output
