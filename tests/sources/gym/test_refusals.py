"""The documents here are made by FastAPI, from the models of Gym's own servers and from look-alikes that play."""

import importlib
from typing import Any

import pytest
from fastapi import FastAPI
from pydantic import BaseModel, create_model

from broker.sources.gym.refusals import why_unplayable, why_unservable

GYM = "nemo_gym.base_resources_server:"


def gyms(name):
    """Gym is slow to import, so that waits for a test that needs it."""
    module, _, attribute = name.partition(":")
    return getattr(
        importlib.import_module(module if name.startswith(GYM) else f"resources_servers.{module}"), attribute
    )


def model(**fields):
    return create_model("Model", **fields)


def described(*tools, seed=BaseModel, seeded=dict, verify=dict):
    app = FastAPI()
    for route, request, reply in [("seed_session", seed, seeded), ("verify", verify, dict)]:

        def handler(body): ...

        handler.__annotations__ = {"body": model() if request is BaseModel else request, "return": reply}
        app.post(f"/{route}")(handler)
    for tool in tools:
        app.post(f"/{tool}")(lambda: None)
    return app.openapi()


def description_of(server):
    """Of a server's class, which is given no settings and never started."""
    config = gyms(GYM + "BaseResourcesServerConfig").model_construct(name="server")
    return gyms(server).model_construct(config=config).setup_webserver().openapi()


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ("blackjack.app:BlackjackEnv", "driven through /reset and /step"),
        ("swe_rebench.app:SWERebenchResourcesServer", "a sandbox (`sandbox_handle`)"),
        ("swebench_pro.app:SWEBenchProResourcesServer", "a sandbox (`sandbox_handle`)"),
        ("vibench.app:VibenchResourcesServer", "files (`asset_paths`)"),
        ("conversational_tool_use_simulation.app:ConversationalToolUseSimulationServer", "/next_user_message"),
    ],
)
def test_a_server_of_gyms_that_needs_its_own_agent_is_refused_with_the_cause_and_the_fix(server, cause):
    refusal = why_unservable(description_of(server))
    assert cause in refusal
    assert "Let Gym run this server directly" in refusal


@pytest.mark.parametrize(
    ("tools", "models", "cause"),
    [
        (["reset", "step"], {"seeded": "osworld.models:OSWorldSeedSessionResponse"}, "/reset and /step"),
        (
            [],
            {
                "seeded": "terminal_bench_4.models:SeedSessionResponse",
                "verify": "terminal_bench_4.models:SandboxedVerifyRequest",
            },
            "a sandbox (`sandbox_descriptor`)",
        ),
        (
            ["step", "close"],
            {"seeded": "aviary.schemas:AviarySeedSessionResponse", "verify": "aviary.schemas:AviaryAgentVerifyRequest"},
            "needs the seed's `env_id`",
        ),
        (
            [],
            {"verify": "nemo_user_sim.episode_contracts:UserSimVerifyRequest"},
            "does not take the model's `response`",
        ),
    ],
    ids=["osworld", "terminal_bench_4", "aviary", "nemo_user_sim"],
)
def test_so_is_one_that_needs_other_packages_to_start_by_its_models(tools, models, cause):
    assert cause in why_unservable(described(*tools, **{role: gyms(name) for role, name in models.items()}))


@pytest.mark.parametrize(
    "server",
    [
        "example_session_state_mgmt.app:StatefulCounterResourcesServer",
        "example_single_tool_call.app:SimpleWeatherResourcesServer",
        "genrm_compare.app:GenRMCompareResourcesServer",
    ],
)
def test_a_server_of_gyms_that_seeds_calls_and_verifies_is_served(server):
    openapi = description_of(server)
    assert "/verify" in openapi["paths"]
    assert why_unservable(openapi) == ""


def test_tools_that_are_called_reset_and_step_are_served():
    assert why_unservable(described("reset", "step")) == ""
    assert why_unservable(described("step", seeded=model(observation=(str, ...)))) == ""


def test_a_sandbox_that_a_seed_may_leave_out_is_no_cause():
    always = model(sandbox_handle=(str, ...))
    assert "a sandbox" in why_unservable(described(seeded=always))
    assert why_unservable(described(seeded=always | model())) == ""
    assert why_unservable(described(seeded=model(sandbox_handle=(str, "")))) == ""
    assert why_unservable(described(seeded=model(sandbox_handle=(str | None, ...)))) == ""
    assert why_unservable(described(seeded=gyms(GYM + "ResourcesSeedSessionResponse"))) == ""


def test_a_typed_seed_that_always_hands_over_a_sandbox_is_refused():
    seeded = model(resources_session_id=(str, ...), sandbox_access=(dict[str, Any], ...))
    assert "a sandbox (`sandbox_access`)" in why_unservable(described(seeded=seeded))


def test_an_id_is_a_cause_only_if_the_seed_makes_it_up_and_the_verify_needs_it():
    with_id = model(session_id=(str, ...))
    assert "`session_id`" in why_unservable(described(seeded=with_id, verify=with_id))
    assert why_unservable(described(seeded=with_id)) == ""
    assert why_unservable(described(verify=with_id)) == ""
    assert why_unservable(described(seed=with_id, seeded=with_id, verify=with_id)) == ""


def test_a_server_with_no_verify_is_refused_unless_it_takes_any_path():
    post = {"post": {"responses": {}}}
    assert "no /verify" in why_unservable({"paths": {"/run": post, "/v1/responses": post}})
    assert why_unservable({"paths": {"/{path}": post}}) == ""


@pytest.mark.parametrize(
    "schema",
    [None, [], {"$ref": 3}, {"$ref": "#/nowhere"}, {"$ref": "#/ring"}, {"anyOf": [1]}, {"required": [[]]}],
    ids=str,
)
def test_a_malformed_schema_is_no_cause(schema):
    body = {"content": {"application/json": {"schema": schema}}}
    post = {"post": {"requestBody": body, "responses": {"200": body}}}
    assert why_unservable({"paths": {"/seed_session": post, "/verify": post}, "ring": {"$ref": "#/ring"}}) == ""


@pytest.mark.parametrize("openapi", [{}, {"detail": "Not Found"}, {"paths": []}, {"paths": {"/": None}}], ids=str)
def test_a_server_that_does_not_describe_itself_is_served(openapi):
    assert why_unservable(openapi) == ""


@pytest.mark.parametrize(
    ("seeded", "cause"),
    [
        ({"sandbox_handle": "box-1"}, "a sandbox (`sandbox_handle`)"),
        ({"session_id": "s", "sandbox_descriptor": {"id": "box-1"}}, "a sandbox (`sandbox_descriptor`)"),
        ({"resources_session_id": "s", "sandbox_access": {"workdir": "/app"}}, "a sandbox (`sandbox_access`)"),
        ({"prd_text": "Build it.", "asset_paths": ["logo"]}, "files (`asset_paths`)"),
        ({"env_id": "e", "obs": [{"content": "2 + 2?"}], "tools": []}, "needs the seed's `env_id`"),
    ],
)
def test_a_seed_whose_reply_the_agent_needs_is_unplayable(seeded, cause):
    assert cause in why_unplayable(seeded)


@pytest.mark.parametrize(
    "seeded",
    [
        {},
        {"resources_session_id": "s", "resources_tools": None, "sandbox_access": None},
        {"mcp": {"url_path": "/mcp"}},
        {"session_id": "s", "status": "ready", "observation": "As the prompt says."},
        {"env_id": "e"},
    ],
    ids=str,
)
def test_any_other_seed_is_playable(seeded):
    assert why_unplayable(seeded) == ""
