import re
import subprocess
import sys
from collections import defaultdict

from bench.report import PAGE, publish
from bench.results import LABELS, ROOT, WORKLOADS, Results, describe_machine

UNLABELLED = ("cold", "warm", "one_pool", "half_pools", "one_worker", "four_workers", "empty_journal", "long_journal")


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True)


def report_in(folder):
    return (folder / PAGE.name).read_text()


def test_a_quick_run_prints_its_targets_and_is_drawn_but_kept_out_of_the_docs(tmp_path):
    results, before = tmp_path / "run.json", PAGE.read_text()
    options = ["--quick", "--ours", f"--results={results}", f"--basetemp={tmp_path / 'run'}"]
    run = python("pytest", "bench", "-k", "grpo_step", *options)
    assert run.returncode == 0, run.stdout
    assert re.search(r"GRPO step of 0.2 s turns past its ideal, %: ours .*at most 5 .*(met|MISSED)", run.stdout)
    assert "CPU per rollout" not in run.stdout

    saved = results.read_text()
    assert "1 skipped" in python("pytest", "bench", "-k", "grpo_step", "--resume", *options).stdout
    assert results.read_text() == saved

    assert "is not a full run" in python("bench.report", results).stderr
    assert PAGE.read_text() == before
    assert python("bench.report", results, "--docs", tmp_path).returncode == 0
    text = report_in(tmp_path)
    assert "generated: sizing -->\n\nNot run." in text
    assert re.search(r"generated: grpo_step -->\n\n\|.*Ideal", text)
    assert "generated: rollout_256 -->\n\nNot run." in text
    assert (tmp_path / "figures/scheduling.png").read_bytes().startswith(b"\x89PNG")
    assert Results.load(tmp_path / "figures/results.json") == Results.load(results)


def test_a_full_run_with_two_rounds_of_one_contender_is_kept_out_of_the_docs(tmp_path):
    workloads = {name: {"ours": [{}] * 3} for name in WORKLOADS}
    workloads["grpo_step"]["semaphore"] = [{}] * 2
    Results(describe_machine(), workloads=workloads).save(tmp_path / "run.json")
    assert "fewer than 3 rounds of grpo_step." in python("bench.report", tmp_path / "run.json").stderr


def test_a_full_run_fills_every_marker_and_shows_a_missed_target(tmp_path):
    def rounds(*values):
        return [defaultdict(lambda value=value: value) for value in values]

    workloads = {name: {contender: rounds(2, 2, 2) for contender in (*LABELS, *UNLABELLED)} for name in WORKLOADS}
    workloads["rollout_256"] |= {"forwarder": rounds(11, 14, 90), "in_process": rounds(6, 7, 90)}
    workloads["workshop_at_once"] |= {"forwarder": rounds(7, 7, 7), "short_poll": rounds(12, 12, 12)}
    publish(Results(describe_machine(), workloads=workloads), tmp_path)

    text = re.sub(" +", " ", report_in(tmp_path))
    assert "Not run." not in text
    assert all(f"generated: {name} -->" in text for name in WORKLOADS)
    assert "(c) ÷ ours | 7 | at least 6 | met |" in text
    assert "(b) ÷ ours | 3.50 | at least 4 | **MISSED** |" in text
    assert "the cheaper (c) ÷ ours (the goal is 5) | 3.50 | at least 4 | **MISSED** |" in text
    assert "(c) with a short poll ÷ ours | 6 | at least 3 | met |" in text
    assert "about 2 calls" in text


def test_the_page_holds_the_committed_run(tmp_path):
    publish(Results.load(PAGE.parent / "figures/results.json"), tmp_path)
    assert report_in(tmp_path) == PAGE.read_text(), "run `python -m bench.report bench/figures/results.json`"
