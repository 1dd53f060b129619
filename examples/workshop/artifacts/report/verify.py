"""Whether the last reply states the value that is really booked."""

import re

import httpx


async def verify(mcp_url, run):
    async with httpx.AsyncClient() as client:
        state = (await client.get(mcp_url.removesuffix("/mcp") + "/state")).raise_for_status().json()
    booked = sum(state["jobs"][name]["value"] for name in state["bookings"])
    reply = run.turns[-1].reply
    stated = re.findall(r"booked value: *(\d+)", reply.text if reply else "", re.IGNORECASE)
    return [{"id": "report", "result": stated[-1:] == [str(booked)]}]
