"""The alert rules, as Prometheus's own promtool evaluates them. Each series has a sample a minute."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.stack import BIN, ROOT

RULES = ROOT / "examples/alerts.yml"
BUNDLE = 'bundle="b",instance="i"'
READY = f'workers{{{BUNDLE},health="ready"}}'
SCORED = f"scored_total{{{BUNDLE}}}"
QUEUED = f"queued{{{BUNDLE}}}"
WAIT = f"oldest_wait_seconds{{{BUNDLE}}}"
ACTIVE = f'slots{{{BUNDLE},state="active"}}'
FAILING = f"failing{{{BUNDLE}}}"
BROKEN = f'masked_total{{{BUNDLE},kind="verifier_error"}}'
CANCELLED = f'masked_total{{{BUNDLE},kind="cancelled"}}'
STRAYS = 'stray_masked_total{instance="i",kind="session_lost"}'
JOURNAL = 'journal_failed{instance="i"}'
DRAINING = 'draining{instance="i"}'
ZERO = "0x30"
ONE = "1x30"
HEALTHY = dict.fromkeys((QUEUED, WAIT, FAILING, BROKEN, CANCELLED, STRAYS, JOURNAL, DRAINING), ZERO)
HEALTHY |= {READY: ONE, ACTIVE: ONE, SCORED: "6000+100x30"}
UNUSED = {SCORED: "6000x30", ACTIVE: ZERO}

CASES = {
    "a healthy run": ({}, None),
    "every verifier has begun to raise": ({SCORED: "6000+100x24 8400x5", BROKEN: "0x24 100+100x5"}, "EpisodesMasked"),
    "one mask in a hundred": ({BROKEN: "0+1x30"}, None),
    "masks that have passed": ({BROKEN: "0+100x10 1000x19"}, None),
    "a trainer that cancels half": ({CANCELLED: "0+100x30"}, None),
    "rollouts of no bundle": ({STRAYS: "0x27 5 9 9"}, "StrayEpisodesMasked"),
    "such rollouts long ago": ({STRAYS: "9x30"}, None),
    "no worker for a queue": (UNUSED | {READY: ZERO, QUEUED: ONE}, "NoWorkers"),
    "no worker can start": (UNUSED | {READY: ZERO, FAILING: ONE}, "NoWorkers"),
    "the only worker is silent": ({READY: ZERO}, "NoWorkers"),
    "no worker, and no use for one": (UNUSED | {READY: ZERO}, None),
    "a worker is being replaced": ({READY: "1x28 0 0", QUEUED: ONE}, None),
    "a drain": ({READY: ZERO, DRAINING: ONE}, None),
    "a queue that does not move": ({QUEUED: ONE, WAIT: "0+60x30", SCORED: "6000x30"}, "QueueStalled"),
    "a long queue that moves": ({QUEUED: ONE, WAIT: "0+60x30"}, None),
    "a step has just begun": ({QUEUED: "0x27 1x2", WAIT: "0x27 0+60x2", SCORED: "6000x30"}, None),
    "a failed journal": ({JOURNAL: "0x29 1"}, "JournalFailed"),
}


def promtool(*arguments):
    program = shutil.which("promtool", path=os.pathsep.join([str(BIN), *os.get_exec_path()]))
    assert program, "these tests need promtool. Run scripts/promtool.sh."
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_valid_and_each_has_a_case_in_which_it_fires():
    promtool("check", "rules", RULES)
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for _, alert in CASES.values() if alert}


@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_for_its_fault_and_no_other_does(case, tmp_path):
    changes, alert = CASES[case]
    series = [{"series": f"episode_broker_{name}", "values": values} for name, values in (HEALTHY | changes).items()]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "case.yml")
