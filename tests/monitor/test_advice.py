import pytest

from broker.monitor.advice import Evidence, Limit, advise, forsaken_after
from broker.wire import broker_pb2 as pb


def times(**seconds):
    return dict.fromkeys(("queue", "deploy", "tools", "scoring", "model"), 0.01) | seconds


def advice(*, health="ready", draining=False, usage=None, bundle=None, **evidence):
    jobs = [
        pb.JobStatus(name="train", usage=pb.Usage(queued=9)),
        pb.JobStatus(name="debug", cap=1),
        pb.JobStatus(name="eval", cap=2, usage=pb.Usage(queued=3)),
    ]
    shown = pb.BundleStatus(name="b", capacity=8, idle_timeout=1800, usage=usage, jobs=jobs, **bundle or {})
    workers = [pb.WorkerStatus(bundle="other", health="ready")]
    workers += [pb.WorkerStatus(bundle="b", health=health)] if health else []
    return advise(shown, pb.StatusResponse(workers=workers, total_capacity=12, draining=draining), Evidence(**evidence))


QUEUE = {"queued": 24, "oldest_wait": 30}
FULL = {"usage": QUEUE, "limit": Limit.CAPACITY}


@pytest.mark.parametrize(
    ("case", "cause", "fix"),
    [
        (FULL, "Too few slots: 24 queued, the oldest for 30.0s.", "--capacity (now 8)"),
        (FULL | {"ended": times(model=600)}, "Too few slots: 24 queued", "--capacity (now 8)"),
        (FULL | {"ended": times(queue=30, deploy=9, model=1)}, "Too few slots", "Slow deploys take 90% of a slot's"),
        ({"limit": Limit.CAPACITY, "ended": times(queue=5, model=10)}, "Too few slots: the queue took 5.0s", "--cap"),
        (FULL | {"limit": Limit.WORKER_SLOTS}, "Too few slots:", "add workers"),
        (FULL | {"limit": Limit.TOTAL_CAPACITY}, "Too few slots across bundles", "--total-capacity (now 12)"),
        (FULL | {"limit": Limit.JOB_CAP}, "Too few slots for a job", 'cap of job "eval" (now 2)'),
        (FULL | {"limit": Limit.SOURCE}, "Too few slots at the source", "the server's own limit"),
        (FULL | {"limit": Limit.MAX_DEPLOYS}, "Too few deploys at once", "--max-deploys"),
        ({"limit": Limit.NO_WORKER, "ended": times(queue=9)}, "No worker was ready", "--workers"),
        ({"ended": times(deploy=6, model=2)}, "Slow deploys: 6.0s an episode, 75%", "episode-broker warm"),
        ({"ended": times(model=1), "open": times(deploy=30)}, "Slow deploys", "episode-broker warm"),
        (FULL | {"ended": times(queue=1, deploy=60)}, "Slow deploys", "episode-broker warm"),
        ({"ended": times(tools=6, model=2)}, "Slow tools", "--workers"),
        ({"ended": times(scoring=6, model=2)}, "Slow scoring", "verifier"),
        ({"ended": times(deploy=1, model=20)}, "Slow model", "inference capacity"),
        ({"ended": times(deploy=3, model=20), "open": times(deploy=3)}, "Slow model", "inference capacity"),
        ({"ended": times(model=20), "limit": Limit.CAPACITY}, "Slow model", "inference capacity"),
        ({"open": times(model=90), "forsaken": 8}, "Slow model", "inference capacity"),
        (FULL | {"forsaken": 6}, "Idle episodes: 6 of 8 slots", "--idle-timeout (now 1800 s)"),
        ({"ended": times(model=1), "forsaken": 2}, "Idle episodes: 2 of 8 slots", "--idle-timeout"),
        (FULL | {"forsaken": 1}, "Too few slots", "--capacity"),
        (FULL | {"bundle": {"failing": "no\nimage."}}, "Episodes cannot start: no\\nimage.", "episode-broker check"),
        (FULL | {"health": None}, "No worker is ready.", "episode-broker worker"),
        (FULL | {"health": "silent"}, "No worker is ready.", "episode-broker worker"),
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
        pytest.param({"usage": {"queued": 5, "oldest_wait": 0.1}, "limit": Limit.CAPACITY}, id="a moment's queue"),
        pytest.param({"usage": QUEUE}, id="the queued have no callers"),
        pytest.param(FULL | {"draining": True, "health": None}, id="draining"),
        pytest.param(FULL | {"bundle": {"retiring": True}}, id="retiring"),
    ],
)
def test_nothing_is_said_when_no_cause_is_plain(case):
    assert advice(**case) == ""


def test_a_slow_model_is_given_longer_before_its_episodes_count_as_forsaken():
    assert forsaken_after(times(model=0.1)) < forsaken_after({}) < 120 < forsaken_after(times(model=120))
