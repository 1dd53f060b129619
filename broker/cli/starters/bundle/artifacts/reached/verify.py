"""Whether the count is right at the end."""

from agentenv_protocol import client


async def verify(mcp_url):
    answer = await client.get_data(mcp_url.removesuffix("/mcp"))
    return [{"id": "count", "result": answer.parts[0].data["count"] == 13}]
