"""/openapi.json is true: its examples play the workshop, and they and real replies fit its schemas."""

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI
from starlette.testclient import TestClient

from broker.client import Credentials
from broker.episodes import MAX_ARGUMENT_BYTES
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from tests.bundles import WORKSHOP

JSON = "application/json"


class Described:
    """A client that holds each reply to the document."""

    def __init__(self, http):
        self.http = http
        self.document = http.get("/openapi.json").json()
        self.unsent = {(path, name) for path in self.document["paths"] for name in self.examples(path)}

    def examples(self, path):
        operation = self.document["paths"][path].get("post")
        return operation["requestBody"]["content"][JSON]["examples"] if operation else {}

    def send_example(self, path, name, status=200, **changes):
        self.unsent.discard((path, name))
        operation = self.document["paths"][path]["post"]
        example = self.examples(path)[name]["value"] | changes
        self.validate(example, operation["requestBody"]["content"][JSON]["schema"])
        in_path = [each for each in operation.get("parameters", []) if each["in"] == "path"]
        url = path.format(**{each["name"]: each["examples"]["view"]["value"] for each in in_path})
        return self.check(path, self.http.post(url, json=example), status, echoed=example)

    def check(self, path, reply, status, echoed=()):
        """Beside the described fields, a reply may have only the request's and the workshop's scores."""
        assert reply.status_code == status, reply.text
        responses = self.document["paths"][path]["post"]["responses"]
        media_type = reply.headers["content-type"].partition(";")[0]
        schema = responses["default" if status == 403 else str(status)]["content"][media_type]["schema"]
        content = reply.json() if media_type == JSON else reply.text
        self.validate(content, schema)
        if media_type == JSON and path != "/aggregate_metrics":  # each Gym has statistics of its own
            described = self.document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
            assert content.keys() <= {*described, *echoed, "value", "report"}
        return content

    def validate(self, value, schema):
        jsonschema.validate(value, schema | {"components": self.document["components"]})


@pytest.fixture
async def workshop(stack):
    broker = await stack.broker("--reward=value=0.5,report=0.5", "--workers=1", source=WORKSHOP)
    return lambda **options: TestClient(Facade(FacadeOptions(broker=broker.address, **options), Credentials()))


def play_every_example(facade):
    for flow in ("legacy", "typed"):
        facade.send_example("/seed_session", flow)
        assert "axle" in facade.send_example("/{tool}", flow)
        verdict = facade.send_example("/verify", flow)
        assert not verdict["mask_sample"], verdict["failure_reason"]
        assert verdict["scores"] == {"value": verdict["value"], "report": verdict["report"]}
        facade.send_example("/close_session", flow)
    assert facade.send_example("/aggregate_metrics", "two_tasks")["key_metrics"]["mean/reward"] == 0.75
    assert not facade.unsent


def be_refused_in_each_way(facade):
    post = facade.http.post
    facade.http.cookies.clear()
    for path in ("/seed_session", "/verify", "/close_session", "/aggregate_metrics"):
        facade.check(path, post(path, content="{"), 400)
        facade.check(path, post(path, json=[]), 422)
        facade.check(path, post(path, headers={"origin": "null"}), 403)
    facade.check("/{tool}", post("/view"), 400)
    facade.check("/{tool}", post("/view", content=bytes(MAX_ARGUMENT_BYTES + 1)), 413)
    facade.send_example("/seed_session", "legacy")
    facade.send_example("/seed_session", "legacy", 409)


async def test_every_example_plays_and_every_reply_is_as_described(workshop):
    with workshop() as http:
        facade = Described(http)
        OpenAPI.model_validate(facade.document)
        play_every_example(facade)
        facade.send_example("/seed_session", "legacy", split="missing")
        assert facade.send_example("/verify", "legacy", split="missing")["mask_sample"]
        be_refused_in_each_way(facade)

    with workshop(masked_as_error=True, mcp=True) as http:
        facade = Described(http)
        assert "mcp" in facade.send_example("/seed_session", "legacy", split="missing")
        facade.send_example("/{tool}", "legacy", 502)
        facade.send_example("/verify", "legacy", 502, split="missing")
        assert "resources_tools" in facade.send_example("/seed_session", "typed", resources_session_id="another")
