import asyncio
import json
import re

import pytest
import yaml

from broker.core.results import MAX_JOBS, Results
from broker.episodes import Kind
from broker.monitor import metrics
from broker.wire import broker_pb2 as pb
from tests import counting
from tests.monitor.watching import Scrape, broker_with_page, scrape
from tests.stack import Rollout, until_usage
from tests.upstreams import ROOT


def dashboard_queries():
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    return [(target["expr"], target["legendFormat"]) for target in targets] + [(query, "") for query in variables]


def alert_queries():
    [group] = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    return [(rule["expr"], " ".join(rule["annotations"].values())) for rule in group["rules"]]


def check_queries(queries, samples):
    """Every word of a query that is not PromQL's own must be a metric, or a label of one that the query uses."""
    promql = {"sum", "min", "max", "by", "without", "on", "and", "or", "unless", "group_left", "label_values"}
    promql |= {"rate", "delta", "increase"}
    labels = {sample.name: {*sample.labels, "instance"} for sample in samples}  # which Prometheus adds
    pairs = {pair for sample in samples for pair in sample.labels.items()}
    for query, legend in queries:
        words = set(re.findall(r"\b[a-z]\w+", re.sub(r'\$\w+|"[^"]*"', "", query))) - promql
        used = words & labels.keys()
        shown = set(re.findall(r"(?:{{|\$labels\.)(\w+)", legend))
        assert used, query
        assert words - used | shown <= set().union(*map(labels.get, used)), query
        assert set(re.findall(r'(\w+)!?="([^"]*)"', query)) <= pairs, query


@pytest.mark.parametrize("processes", [1, 2])
async def test_the_metrics_agree_with_a_known_run_and_the_dashboard_and_alerts_use_no_others(stack, session, processes):
    broker = await broker_with_page(stack, "--capacity=4")
    facade = await stack.facade(broker, "--job=train", f"--workers={processes}")

    def rollout(index=0):  # a connection for each request, so that they spread over the facade's processes
        return Rollout(session, facade, counting.row(index), headers={"Connection": "close"})

    verdicts = await asyncio.gather(*(rollout(index).count_to(3) for index in range(20)))
    for _ in range(2):
        broken = await rollout().seed()
        await broken.call("act", {"do": "raise"})
        assert (await broken.verify())["failure_kind"] == Kind.ENVIRONMENT_ERROR
    for _ in range(5):
        await rollout().seed()
    await until_usage(broker, active=4, queued=1)
    of_broker, of_facade = await scrape(session, broker.page), await scrape(session, facade.url)

    rewards = sum(counting.reward_for(index, 3) for index in range(20))
    assert sum(verdict["reward"] for verdict in verdicts) == pytest.approx(rewards)
    for prefix, labels in (("episode_broker_", {}), ("episode_broker_job_", {"job_name": "train"})):
        wanted = {"scored_total": 20, "masked_total": 2, "calls_total": 62, "replays_total": 0, "rewards": rewards}
        wanted |= {"slots": 4, "idle_slots": 4, "queued": 1}
        assert {name: of_broker(prefix + name, **labels) for name in wanted} == pytest.approx(wanted)
        assert of_broker(prefix + "oldest_wait_seconds") > 0
        assert all(of_broker(prefix + "phase_seconds_total", phase=p) > 0 for p in ("queue", "tools", "scoring"))
    assert of_broker("episode_broker_masked_total", kind=Kind.ENVIRONMENT_ERROR) == 2
    assert of_broker("episode_broker_capacity") == of_broker("episode_broker_slots", state="active") == 4
    assert of_broker("episode_broker_workers", health="ready") == of_broker("episode_broker_workers") == 1

    requests = {
        route: of_facade("gym_facade_requests_total", route=route) for route in ("seed_session", "tool", "verify")
    }
    assert requests == {"seed_session": 27, "tool": 62, "verify": 22}
    assert of_facade("gym_facade_masked_total", kind=Kind.ENVIRONMENT_ERROR) == 2
    assert of_facade("gym_facade_masked_total") == 2
    check_queries(dashboard_queries() + alert_queries(), of_broker.samples + of_facade.samples)

    manual = (ROOT / "docs/monitoring.md").read_text()
    names = {sample.name.replace("_job_", "_") for sample in of_broker.samples + of_facade.samples}
    assert not {name for name in names if f"`{name}`" not in manual and not name.endswith("_created")}


def test_users_cannot_add_series_without_bound_or_crowd_out_our_own_kinds():
    results = Results()
    for number in range(1000):
        results.add("e", f"job-{number}", pb.Verdict(failure=pb.Failure(kind=f'"\n{number}' * 500)), now=0)
    results.add("e", "job-0", pb.Verdict(failure=pb.Failure(kind=Kind.LOST)), now=0)
    jobs = [pb.JobStatus(name=name, usage=tally.usage(0)) for name, tally in results.jobs.items()]
    bundle = pb.BundleStatus(name='a "b"\\\n', usage=results.total.usage(0), jobs=jobs)
    scraped = Scrape(metrics.render(pb.StatusResponse(bundles=[bundle], strays=bundle.usage)).decode())
    assert scraped.values_of("bundle") == {bundle.name}
    assert len(scraped.values_of("job_name")) == MAX_JOBS
    assert len(scraped.values_of("kind")) == len(Kind) + 16 + 1
    assert max(map(len, scraped.values_of("kind"))) == 256
    assert scraped("episode_broker_masked_total") == 1001
    assert scraped("episode_broker_masked_total", kind=Kind.LOST) == 1
