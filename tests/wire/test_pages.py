from dataclasses import replace

import pytest

from broker.episodes import Catalog, Task
from broker.wire import pages

RELEASED = Catalog(whole_rows=True)


@pytest.mark.parametrize("learned_since", [{"in_groups": True}, {"tasks": [Task("train", 0)]}])
async def test_a_worker_agrees_with_one_of_the_first_release_on_the_same_server(learned_since):
    assert await pages.digest_of(replace(RELEASED, **learned_since)) == await pages.digest_of(RELEASED)


async def test_tasks_with_prompts_still_tell_two_catalogs_apart():
    listing = replace(RELEASED, tasks=[Task("train", 0, prompt="Go.")])
    assert await pages.digest_of(listing) != await pages.digest_of(RELEASED)
