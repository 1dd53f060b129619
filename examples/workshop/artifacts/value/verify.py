"""The share of all the jobs' value that is booked at the end."""

import httpx


async def verify(mcp_url):
    async with httpx.AsyncClient() as client:
        state = (await client.get(mcp_url.removesuffix("/mcp") + "/state")).raise_for_status().json()
    return [
        {"id": name, "result": name in state["bookings"], "weight": job["value"]} for name, job in state["jobs"].items()
    ]
