import math

import pytest

from broker.monitor.advice import Evidence, Limit, QueueCause, advise, forsaken_after
from broker.monitor.trouble import by_bundle
from broker.settings.options import BundleTable
from broker.wire import broker_pb2 as pb


def times(**seconds):
    return dict.fromkeys(("queue", "deploy", "tools", "scoring", "model"), 0.01) | seconds


def advice(*, health="ready", draining=False, usage=None, bundle=None, table=None, **evidence):
    shown = pb.BundleStatus(capacity=8, usage=usage, **{"name": "b"} | (bundle or {}))
    workers = [pb.WorkerStatus(bundle="other", health="ready")]
    workers += [pb.WorkerStatus(bundle=shown.name, health=health)] if health else []
    [facts] = by_bundle(pb.StatusResponse(bundles=[shown], workers=workers, draining=draining))
    return advise(facts, Evidence(BundleTable(source="python:a:B", **table or {}), **evidence))


def held_up_by(*cause):
    return {"usage": QUEUE, "queue_cause": QueueCause(*cause), "is_held_up": True}


QUEUE = {"queued": 24, "oldest_wait": 30}
FULL = held_up_by(Limit.CAPACITY, 8)
WAS_FULL = {"queue_cause": FULL["queue_cause"]}
HAD_NO_WORKER = {"queue_cause": QueueCause(Limit.NO_WORKER), "ended": times(queue=9)}
IDLE = {"forsaken": {"train": [70] * 5, "eval": [90]}}


@pytest.mark.parametrize(
    ("case", "cause", "fix"),
    [
        (FULL, "Too few slots: 24 queued, the oldest for 30.0s.", "--capacity (now 8)"),
        (FULL | {"ended": times(model=600)}, "Too few slots: 24 queued", "--capacity (now 8)"),
        (FULL | {"ended": times(queue=30, deploy=9, model=1)}, "Too few slots", "Slow deploys take 90% of a slot's"),
        (FULL | {"own_settings": {"capacity"}, "bundle": {"name": "a.b"}}, "Too few slots", '[bundles."a.b"] table'),
        (WAS_FULL | {"ended": times(queue=5, model=10)}, "Too few slots: the queue took 5.0s", "--capacity"),
        (held_up_by(Limit.TOTAL_CAPACITY, 12), "Too few slots across bundles", "--total-capacity (now 12)"),
        (held_up_by(Limit.JOB_CAP, 2, "eval"), "Too few slots for a job", 'cap of job "eval" (now 2)'),
        (held_up_by(Limit.SOURCE), "Too few slots at the source", "the server's own limit"),
        (held_up_by(Limit.MAX_DEPLOYS), "Too few deploys at once", "--max-deploys"),
        (HAD_NO_WORKER | {"table": {"workers": 0}}, "No worker was ready", "--workers"),
        ({"ended": times(deploy=6, model=2)}, "Slow deploys: 6.0s an episode, 75%", "episode-broker warm"),
        ({"ended": times(model=1), "open": times(deploy=30)}, "Slow deploys", "episode-broker warm"),
        (FULL | {"ended": times(queue=1, deploy=60)}, "Slow deploys", "episode-broker warm"),
        ({"ended": times(tools=6, model=2)}, "Slow tools", "times each call"),
        ({"ended": times(tools=6, model=2), "is_short_of_cpu": True}, "Slow tools", "short of CPU. Add cores"),
        ({"ended": times(scoring=6, model=2)}, "Slow scoring", "verifier"),
        ({"ended": times(deploy=1, model=20)}, "Slow model", "inference capacity"),
        ({"ended": times(deploy=3, model=20), "open": times(deploy=3)}, "Slow model", "inference capacity"),
        (WAS_FULL | {"ended": times(model=20)}, "Slow model", "inference capacity"),
        (FULL | IDLE, "Idle episodes: 6 of 8 slots", "--idle-timeout (now 1800 s)"),
        (IDLE | {"own_settings": {"idle_timeout"}}, "Idle episodes", "idle-timeout in the config's [bundles.b] table"),
        (FULL | {"forsaken": {"train": [70]}}, "Too few slots", "--capacity"),
        (FULL | {"bundle": {"failing": "no\nimage."}}, "Episodes cannot start: no\\nimage.", "episode-broker check"),
        (FULL | {"health": None}, "No worker is ready.", "episode-broker worker"),
        ({"health": "joining"}, "No worker is ready yet", "starting"),
    ],
)
def test_advice_names_the_cause_and_what_to_change(case, cause, fix):
    line = advice(**case)
    assert line.startswith(cause)
    assert fix in line
    assert line.isprintable()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({}, id="nothing has been played"),
        pytest.param({"ended": times(deploy=0.3)}, id="everything is quick"),
        pytest.param({"ended": times(deploy=3, tools=3, scoring=2, model=4)}, id="no phase stands out"),
        pytest.param(FULL | {"usage": {"queued": 5, "oldest_wait": 0.1}}, id="a moment's queue"),
        pytest.param(WAS_FULL | {"usage": QUEUE}, id="the queued have no callers"),
        pytest.param(HAD_NO_WORKER, id="the worker that is kept running had to start"),
        pytest.param(FULL | {"health": "silent"}, id="a worker is silent"),
        pytest.param(FULL | {"draining": True, "health": None}, id="draining"),
        pytest.param(FULL | {"bundle": {"retiring": True}}, id="retiring"),
    ],
)
def test_nothing_is_said_when_no_change_would_help(case):
    assert advice(**case) == ""


def test_a_slow_model_is_given_longer_before_its_episodes_count_as_forsaken():
    unknown = forsaken_after({}, math.inf)
    assert forsaken_after(times(model=0.1), 0.1) < unknown < 120 < forsaken_after(times(model=120), math.inf)
    assert forsaken_after({}, 0.1) == unknown < 120 < forsaken_after({}, 120)
