"""/openapi.json is true: its examples play the workshop, and they and their replies fit its schemas."""

import jsonschema
from fastapi.openapi.models import OpenAPI
from starlette.testclient import TestClient

from broker.client import Credentials
from gym_facade.app import Facade
from gym_facade.options import FacadeOptions
from tests.bundles import WORKSHOP


def send_example(http, document, path, name):
    operation = document["paths"][path]["post"]
    request = operation["requestBody"]["content"]["application/json"]
    example = request["examples"].pop(name)["value"]
    jsonschema.validate(example, request["schema"])
    in_path = {each["name"]: each["example"] for each in operation.get("parameters", []) if each["in"] == "path"}

    reply = http.post(path.format(**in_path), json=example)
    assert reply.status_code == 200, reply.text
    media_type = reply.headers["content-type"].partition(";")[0]
    content = reply.json() if media_type == "application/json" else reply.text
    jsonschema.validate(content, operation["responses"]["200"]["content"][media_type]["schema"])
    return content


async def test_every_example_plays(stack):
    broker = await stack.broker("--reward=value=0.5,report=0.5", "--workers=1", source=WORKSHOP)
    with TestClient(Facade(FacadeOptions(broker=broker.address), Credentials())) as http:
        document = http.get("/openapi.json").json()
        OpenAPI.model_validate(document)
        for flow in ("legacy", "typed"):
            send_example(http, document, "/seed_session", flow)
            assert "axle" in send_example(http, document, "/{tool}", flow)
            verdict = send_example(http, document, "/verify", flow)
            assert not verdict["mask_sample"], verdict["failure_reason"]
            assert verdict["scores"] == {"value": verdict["value"], "report": verdict["report"]}
            send_example(http, document, "/close_session", flow)
        assert send_example(http, document, "/aggregate_metrics", "two_tasks")["key_metrics"]["mean/reward"] == 0.75

    posts = [methods["post"] for methods in document["paths"].values() if "post" in methods]
    unsent = [post["requestBody"]["content"]["application/json"]["examples"] for post in posts]
    assert unsent == [{}] * 5
