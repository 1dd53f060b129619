"""The facade's own decisions, in this process."""

from urllib.parse import unquote

import orjson
import pytest
from starlette.testclient import TestClient

from broker.client.episode import Step, TooManyHeld
from broker.episodes import FORFEITED, GYM_ROUTES, Attempt, EpisodeFailed, Failure, Kind, Output, Receipt, Verdict
from gym_facade.cookie import Stage, read_cookie
from tests.counting import row
from tests.gym_facade.scripted import ScriptedBroker, app_over, scripted_facade
from tests.stack import assert_masked, response

VERIFY = row() | {"response": response()}
TYPED_NAMES = {"resources_session_id": "s", "episode_id": {"rollout_id": "r"}}
STAMP = {"_ng_group_id": "g", "_ng_group_attempt": 2, "_ng_rollout_index": 5}


@pytest.fixture(scope="module")
def shared():
    with scripted_facade() as started:
        yield started


@pytest.fixture
def seeded(shared):
    broker, http = shared
    http.cookies.clear()
    http.post("/seed_session", json=row())
    broker.asked.clear()
    return broker, http


def cookie_of(reply):
    return read_cookie(reply.headers["set-cookie"].encode())


@pytest.mark.parametrize("name", ["docs", "redoc", "ready", "metrics", "ng-rollout", "VERIFY"])
def test_a_tool_may_have_the_name_of_a_page(seeded, name):
    _, http = seeded
    reply = http.post(f"/{name}")
    assert (reply.status_code, reply.text, cookie_of(reply).step) == (200, f"ran {name}", 1)


@pytest.mark.parametrize("name", ["openapi.json", "a/increment", "two words", "météo"])
def test_a_tool_is_called_by_the_name_that_its_escaped_path_spells(seeded, name):
    _, http = seeded
    assert http.post(f"/{name}").text == f"ran {name}"


ODD_NAMES = ["", "increment/", "ready/", "verify/", "mcp/", "ng-rollout/", "ng-rollout/x"]
ODD_NAMES += ["%76erify", "verify%0A", "ng-rollout/%78/verify", "ng-rollout%2Fx/verify"]


@pytest.mark.parametrize("name", [*ODD_NAMES, "reverify_mode", "mcp"])
def test_any_other_name_is_an_unknown_tool_and_keeps_the_cookie(seeded, name):
    broker, http = seeded
    reply = http.post(f"/{name}", json=VERIFY)
    assert (reply.status_code, reply.text) == (200, f"There is no tool named {unquote(name)!r}.")
    assert (cookie_of(reply).stage, broker.asked) == (Stage.OPEN, [])


@pytest.mark.parametrize("name", sorted(GYM_ROUTES - {"close_session"}))
def test_what_a_model_can_send_to_one_of_gyms_routes_never_reaches_the_broker(seeded, name):
    broker, http = seeded
    seen = {"responses_create_params": row()["responses_create_params"], "response": response()}
    for arguments in ({}, seen, row(9), TYPED_NAMES | {"task_data": row(9)}):
        reply = http.post(f"/{name}", json=arguments)
        assert (cookie_of(reply).stage, broker.asked) == (Stage.OPEN, [])


def test_a_get_of_what_is_not_offered_is_a_404_and_of_mcp_a_405(shared):
    _, http = shared
    paths = ["/ng-control/v1/checkpoint/state", "/verify", "/increment", "/docs", "/%72eady"]
    assert [http.get(path).status_code for path in paths] == [404] * len(paths)
    for reply in (http.get("/mcp"), http.delete("/ng-rollout/x/mcp/")):
        assert (reply.status_code, reply.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("prefix", ["/ng-rollout/7-a1", "/ng-rollout/r.1/training-token-capture"])
def test_every_route_works_under_the_rollout_prefix(shared, prefix):
    broker, http = shared
    http.cookies.clear()
    broker.asked.clear()
    for path, body in (("seed_session", row()), ("read", {}), ("verify", VERIFY), ("close_session", TYPED_NAMES)):
        http.post(f"{prefix}/{path}", json=body)
    assert broker.operations == ["seed", "step", "verify", "close"]
    assert http.get(f"{prefix}/reverify_mode").json() == "unsupported"
    assert http.get(f"{prefix}/").status_code == 200


@pytest.mark.parametrize("seed", [row() | STAMP, TYPED_NAMES | {"task_data": row() | STAMP}], ids=["legacy", "typed"])
def test_a_seed_says_which_attempt_it_is(shared, seed):
    broker, http = shared
    http.cookies.clear()
    http.post("/seed_session", json=seed)
    assert broker.last("seed").attempt == Attempt('"g"', sibling=5, number=2)


def test_a_legacy_seed_that_the_broker_has_closed_is_no_error_that_would_fail_its_batch(shared):
    broker, http = shared
    http.cookies.clear()
    broker.answers["seed"].append(EpisodeFailed(Kind.CLOSED, "a later attempt has begun."))
    assert http.post("/seed_session", json=row() | STAMP).status_code == 200


def test_a_verify_offers_its_transcripts_calls_and_a_hash_that_tells_them_from_others(seeded):
    broker, http = seeded
    offered = []
    for transcript in (response(), response("Done.", "a", "b"), response("Done.", "b", "a"), {}, {"output": []}):
        http.post("/verify", json=row() | {"response": transcript})
        offered.append(broker.last("verify").transcript)
    assert [[call.tool for call in each.read_calls()] for each in offered[:3]] == [[], ["a", "b"], ["b", "a"]]
    assert (len({each.calls_hash for each in offered[:3]}), offered[3:]) == (3, [None, None])


def test_the_cookie_follows_the_brokers_step_forwards_until_the_verify(seeded):
    broker, http = seeded
    broker.answers["step"] += [Step(Output(""), number, 1) for number in (4, 2, 9)]
    assert [cookie_of(http.post("/read")).step for _ in range(2)] == [4, 4]
    finished = cookie_of(http.post("/verify", json=VERIFY))
    assert cookie_of(http.post("/read")) == finished


@pytest.mark.parametrize("learned_from", ["seed", "verify"])
def test_verdicts_without_a_score_keep_the_component_names_at_zero(learned_from):
    with scripted_facade() as (broker, http):
        broker.answers[learned_from].append({"seed": ("a", "b"), "verify": Verdict(3, {"a": 1, "b": 2})}[learned_from])
        http.post("/seed_session", json=row())
        http.post("/verify", json=VERIFY)

        http.cookies.clear()
        broker.answers["verify"].append(Verdict.masked(Kind.LOST, "no cookie"))
        without_cookie = http.post("/verify", json=VERIFY).json()

        broker.answers["seed"].append(EpisodeFailed(Kind.BROKER_UNREACHABLE, "away"))
        http.post("/seed_session", json=row())
        unreachable = http.post("/verify", json=VERIFY).json()

        http.cookies.clear()
        http.post("/seed_session", json=row())
        broker.answers["verify"].append(Verdict(extra=FORFEITED))
        forfeit = http.post("/verify", json=VERIFY).json()

    assert_masked(without_cookie, Kind.LOST, "cookie")
    assert_masked(unreachable, Kind.BROKER_UNREACHABLE, "away")
    assert (forfeit["mask_sample"], "_ng_failure_class" in forfeit) == (False, False)
    for verdict in (without_cookie, unreachable, forfeit):
        assert (verdict["reward"], verdict["reward_components"]) == (0, {"a": 0, "b": 0})


def test_a_masked_reply_has_every_field_that_nemo_rl_would_log_of_a_scored_one():
    with scripted_facade() as (broker, http):
        broker.answers["verify"] += [Verdict(0.5, scores={"value": 0.5}), Verdict.masked(Kind.LOST, "died")]
        values = []
        for _ in range(2):
            http.post("/seed_session", json=row())
            values.append(http.post("/verify", json=VERIFY).json()["value"])
    assert values == [0.5, None]


@pytest.mark.parametrize(
    ("seed", "stamp", "is_retried"),
    [
        (row(), {}, True),
        (TYPED_NAMES | {"task_data": row()}, {}, False),
        (None, {"_ng_task_index": 0}, True),
        (None, {}, False),
    ],
)
def test_only_a_mask_of_the_legacy_flow_has_gyms_failure_class(seed, stamp, is_retried):
    with scripted_facade() as (broker, http):
        broker.answers["verify"].append(Verdict.masked(Kind.LOST, "died"))
        if seed:
            http.post("/seed_session", json=seed)
        verdict = http.post("/verify", json=VERIFY | stamp).json()
    assert verdict.get("_ng_failure_class") == (Kind.LOST if is_retried else None)


def test_masked_as_error_turns_a_mask_into_an_http_error():
    with scripted_facade(masked_as_error=True) as (broker, http):
        http.post("/seed_session", json=row())
        assert http.post("/verify", json=VERIFY).json()["reward"] == 1

        broker.answers["seed"].append(EpisodeFailed(Kind.BAD_ROW, "no such task"))
        broker.answers["step"].append(EpisodeFailed(Kind.BAD_ROW, "no such task"))
        broker.answers["verify"].append(Verdict.masked(Kind.BAD_ROW, "no such task"))
        seed, call, verify = (
            http.post("/seed_session", json=row()),
            http.post("/read"),
            http.post("/verify", json=VERIFY),
        )
    assert [reply.status_code for reply in (seed, call, verify)] == [502] * 3
    assert (verify.json()["failure_kind"], "reward" in verify.json()) == (Kind.BAD_ROW, False)


@pytest.mark.parametrize(
    ("output", "status", "media_type"),
    [
        (Output("{}", status=422, media_type="application/json"), 422, "application/json"),
        (Output("", status=204, media_type="text/html"), 204, "text/html"),
        (Output("kept", status=204, media_type=" "), 200, "text/plain; charset=utf-8"),
        (Output("kept", status=101, media_type="a/b\r\nset-cookie: x"), 200, "text/plain; charset=utf-8"),
    ],
)
def test_a_gym_servers_status_and_media_type_are_passed_on_where_http_allows(seeded, output, status, media_type):
    broker, http = seeded
    broker.answers["step"].append(Step(output, 1, 1))
    reply = http.post("/read")
    assert (reply.status_code, reply.headers["content-type"], reply.text) == (status, media_type, output.text)


def test_a_fault_of_the_facades_own_masks_the_episode_and_keeps_its_cookie(seeded):
    broker, http = seeded
    broker.answers["step"].append(ZeroDivisionError())
    reply = http.post("/read")
    assert (reply.status_code, cookie_of(reply).step) == (500, 0)
    assert broker.last("give_up").failure.kind == Kind.ENVIRONMENT_ERROR


def test_where_it_cannot_hang_up_the_facade_asks_again_itself(seeded):
    broker, http = seeded
    broker.answers["step"] += [TooManyHeld(), TooManyHeld()]
    assert http.post("/read").text == "ran read"
    assert broker.operations == ["step"] * 3


def test_an_app_whose_lifespan_never_ran_says_so_and_does_not_hang():
    with pytest.raises(RuntimeError, match="with TestClient"):
        TestClient(app_over(ScriptedBroker())).post("/seed_session", json=row())


def test_a_verify_passes_on_the_first_receipt_that_the_model_was_given_for_an_episode_of_its_cookie(seeded):
    broker, http = seeded
    first = http.post("/verify", json=VERIFY)
    http.post("/seed_session", json=row(9))
    second = http.post("/verify", json=row(9) | {"response": response()})
    strangers = second.text.replace(cookie_of(second).episode, "0" * 32)
    outputs = [{"type": "function_call_output", "output": text} for text in (strangers, second.text, first.text)]
    http.post("/verify", json=row() | {"response": {"output": outputs}})
    assert broker.last("verify").receipt == Receipt(cookie_of(first).episode, is_verdict=True)


def test_a_verify_without_a_cookie_brings_its_row_and_its_calls():
    request = row() | STAMP | {"response": response("Done.", "never_run")}
    with scripted_facade() as (broker, http):
        assert http.post("/verify", json=request).json()["reward"] == 1
    [asked] = broker.asked
    assert (orjson.loads(asked.row.raw), orjson.loads(asked.request)) == (row() | STAMP, request)
    assert ([(call.tool, call.output) for call in asked.calls], asked.has_stray_output) == (
        [("never_run", None)],
        False,
    )


def test_with_mcp_a_verify_without_a_cookie_is_masked_since_its_transcript_may_lack_calls():
    with scripted_facade(mcp=True) as (broker, http):
        assert_masked(http.post("/verify", json=VERIFY).json(), Kind.LOST, "cookie")
    assert broker.asked == []


@pytest.mark.parametrize(
    ("answer", "status", "text"),
    [
        (Output('{"own": 1}', status=200, media_type="application/json"), 200, '{"own": 1}'),
        (Output("bad rows", is_error=True, status=422), 422, "bad rows"),
        (EpisodeFailed(Kind.CALL_TIMEOUT, "no worker was there"), 502, "no worker was there"),
        (EpisodeFailed(Kind.BROKER_UNREACHABLE, "away"), 200, '"mean/reward":0.5'),
        (None, 200, '"mean/reward":0.5'),
    ],
)
def test_statistics_are_the_gym_servers_own_where_there_is_one(shared, answer, status, text):
    broker, http = shared
    http.cookies.clear()
    broker.answers["aggregate"].append(answer)
    results = [{"_ng_task_index": 0, "_ng_rollout_index": 0, "reward": 0.5}]
    reply = http.post("/aggregate_metrics", json={"verify_responses": results})
    assert (reply.status_code, text in reply.text) == (status, True)


def test_what_a_gym_server_left_out_of_its_reply_stays_out_except_what_trainers_need(shared):
    broker, http = shared
    http.cookies.clear()
    request = VERIFY | STAMP | {"answer": 4, "_config": {}}
    broker.answers["verify"].append(Verdict(1, omitted=tuple(request)))
    reply = http.post("/verify", json=request).json()
    assert request.keys() & reply.keys() == {"responses_create_params", "response", *STAMP}


def test_a_gym_servers_own_ng_fields_stay_out_of_a_typed_reply(shared):
    broker, http = shared
    http.cookies.clear()
    broker.answers["verify"].append(
        Verdict(failure=Failure("judge_failed", "429"), extra=b'{"_ng_failure_class": "x"}')
    )
    http.post("/seed_session", json=TYPED_NAMES | {"task_data": row()})
    reply = http.post("/verify", json=VERIFY).json()
    assert (reply["mask_sample"], "_ng_failure_class" in reply) == (True, False)
