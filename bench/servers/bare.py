"""(a) The floor: FastAPI routes that read the body and answer, with no state, no parsing and no reward."""

import sys

import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI(openapi_url=None)


@app.post("/add")
@app.post("/seed_session")
@app.post("/verify")
async def echo(request: Request) -> Response:
    return Response(await request.body(), media_type="application/json")


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), loop="uvloop", http="httptools", log_level="warning", timeout_keep_alive=30)
