"""Which tests `make test-release` runs. `make test` runs every other.

A test is for release if it starts processes of its own, through the fixture `stack`, or is listed in `SLOW`. Those in
`MAIN_PATH` never are. An entry is a file under tests/, or FILE::TEST.
"""

MAIN_PATH = {
    # One chaos run, and one real Gym, which is the README's demo
    "chaos/test_chaos.py::test_with_replay_a_short_run_of_every_fault_masks_next_to_nothing",
    "test_project.py::test_the_readmes_commands_run_as_typed",
    # A few seconds each
    "evaluation/test_eval.py::test_ctrl_c_loses_nothing_that_had_ended_and_leaves_nothing_running",
    "gym_facade/test_export.py::test_a_bundles_rows_hold_the_prompt_and_every_turns_tools",
    "gym_facade/test_export_launched.py::test_a_crashed_own_broker_comes_back_with_every_open_episode",
    "gym_facade/test_recorded.py::test_whatever_the_model_did_its_rollout_gets_the_same_reward_again",
    "journal/test_journal.py::test_a_journal_of_format_1_opens_whole",
    "monitor/test_web.py::test_with_tokens_only_a_clients_or_an_admins_opens_the_page",
    "service/test_access.py::test_each_token_opens_only_its_own_rpcs",
    "service/test_queueing.py::test_abandoned_slots_come_back_and_identical_seeds_are_separate_episodes",
    "service/test_reload.py::test_a_removed_bundle_finishes_its_episodes_and_then_goes",
    "service/test_replay.py::test_without_replay_surviving_workers_carry_their_episodes_over_a_restart",
    "workers/test_local.py::test_a_drain_admits_nothing_and_lets_open_episodes_finish",
    "workers/test_ray_refusals.py::test_a_bad_setting_is_refused_before_ray_is_dialled",
}

SLOW = {
    # Packaging, older Gyms, and further runs of the newest
    "ecosystem/test_packaging.py",
    "ecosystem/test_real_gym.py",
    "ecosystem/test_real_gym_records.py",
    # The browser
    "monitor/test_page_layout.py",
    # Namespaces, and a package index
    "chaos/test_hosts.py",
    "sandbox/fork/test_build.py::test_an_editable_package_is_imported_from_the_servers_own_files",
    "ecosystem/test_real_gym_containers.py",
    "sandbox/container/test_image.py",
    "sandbox/container/test_limits.py",
    "sandbox/container/test_sandbox.py",
    "sandbox/test_hosts.py",
    "sources/classes/test_sandboxed.py",
    "sources/test_contained.py",
    "sources/harbor/test_following.py",
    "sources/harbor/test_hidden_tests.py",
    "sources/harbor/test_shell.py",
    "sandbox/fork/test_reaping.py",
    "sandbox/fork/test_separation.py",
    "sandbox/fork/test_template.py",
    "gym_sweep/test_sweep.py::test_servers_of_each_kind_give_what_they_give_directly_or_are_refused",
    "sources/test_forked.py",
    "sources/test_lanes.py::test_every_example_task_reads_and_scores_the_same_in_both_lanes",
    # Servers that are slow to start
    "bench/test_load.py",
    "bench/test_report.py::test_a_quick_run_prints_its_targets_and_is_drawn_but_kept_out_of_the_docs",
    "cli/test_check.py::test_a_bundle_that_can_tell_the_lanes_apart_is_a_problem_unless_the_episode_api_is_chosen",
    "examples/test_train_trl_facade.py",
    "examples/test_workshop.py::test_the_source_gives_the_rewards_of_agentenvs_own_episode_api",
    "sources/gym/test_real_servers.py",
    "sources/openenv/test_bundle.py",
}


def is_for_release(node_id, fixtures):
    test = node_id.removeprefix("tests/").partition("[")[0]
    entries = {test, test.partition("::")[0]}
    if entries & MAIN_PATH:
        return False
    return "stack" in fixtures or bool(entries & SLOW)
