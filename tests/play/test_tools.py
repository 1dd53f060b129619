import pytest
from yarl import URL

from broker.episodes import GYM_ROUTES, EpisodeFailed, Kind
from broker.play.tools import check_shown

LOST_IN_A_PATH = ["", "why?", "c#", "a%20b", "a\tb", "a\\b", "..", "a/../b", "a//b", "a/", "ng-rollout/x/a", "x" * 257]


def failure_of(name, *, shown):
    names = frozenset({"fine", name})
    try:
        check_shown(names, names if shown else None)
    except EpisodeFailed as failed:
        return failed.failure
    return None


@pytest.mark.parametrize("name", ["math.add", "git/log", "two words", "météo", "天気", "a:b+c", "...", "x" * 256])
def test_a_name_that_gyms_client_sends_unchanged_is_callable(name):
    assert URL(f"http://facade/{name}").path == f"/{name}"
    assert failure_of(name, shown=True) is None


@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize("name", LOST_IN_A_PATH, ids=lambda name: name[:16])
def test_a_tool_whose_name_a_path_would_change_masks_its_episode(name, shown):
    failure = failure_of(name, shown=shown)
    assert failure.kind == Kind.ENVIRONMENT_ERROR
    assert f'"{name[:256]}" cannot be called' in failure.reason


@pytest.mark.parametrize("name", sorted(GYM_ROUTES))
def test_a_tool_with_a_routes_name_masks_only_an_episode_whose_calls_come_by_those_routes(name):
    assert f'"{name}" cannot be called' in failure_of(name, shown=True).reason
    assert failure_of(name, shown=False) is None
