"""Serves a bundle as AgentEnv's own OpenEnv server, at stock settings: `python -m examples.serve_openenv --port P`."""

import argparse
import signal
import sys
from pathlib import Path

import uvicorn
from agent_env.openenv import build_app

from examples.stock import WORKSHOP, stock_agentenv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", type=Path, default=WORKSHOP)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--capacity", type=int, default=8)
    parser.add_argument("--reward", help='the step whose score is the reward (for the workshop: "value")')
    options = parser.parse_args()
    reward = options.reward or ("value" if options.bundle.resolve().name == WORKSHOP.name else None)
    # uvicorn raises the signal again once it has stopped, which by default would leave the state folder behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with stock_agentenv(options.bundle):
        app = build_app(options.bundle, reward=reward, sandbox="local", max_concurrent_envs=options.capacity)
        uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
