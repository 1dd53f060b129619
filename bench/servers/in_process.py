"""(b) A stock Gym resources server with the environment in its own process, in the shape of Gym's examples."""

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from nemo_gym.base_resources_server import (
    BaseSeedSessionRequest,
    BaseSeedSessionResponse,
    BaseVerifyRequest,
    BaseVerifyResponse,
    SimpleResourcesServer,
)
from nemo_gym.server_utils import SESSION_ID_KEY
from pydantic import BaseModel, Field

from bench.servers.tally import TOOL, Tally


class Seed(BaseSeedSessionRequest):
    split: str
    index: int


class Add(BaseModel):
    seconds: float = 0


class InProcess(SimpleResourcesServer):
    ray_enabled = False
    tallies: dict = Field(default_factory=dict)

    def setup_webserver(self) -> FastAPI:
        app = super().setup_webserver()
        app.post(f"/{TOOL}")(self.add)
        return app

    async def seed_session(self, request: Request, body: Seed) -> BaseSeedSessionResponse:
        self.tallies[request.session[SESSION_ID_KEY]] = tally = Tally(body.split, body.index)
        await tally.deploy()
        return BaseSeedSessionResponse()

    async def add(self, request: Request, body: Add) -> PlainTextResponse:
        return PlainTextResponse(await self.tallies[request.session[SESSION_ID_KEY]].add(body.seconds))

    async def verify(self, request: Request, body: BaseVerifyRequest) -> BaseVerifyResponse:
        tally = self.tallies.pop(request.session[SESSION_ID_KEY])
        tally.close()
        return BaseVerifyResponse(**body.model_dump(), reward=tally.reward)


if __name__ == "__main__":
    InProcess.run_webserver()
