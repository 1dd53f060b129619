"""The share of the money received that is settled at the end."""

from agentenv_protocol import client


async def verify(mcp_url):
    answer = await client.get_data(mcp_url.removesuffix("/mcp"))
    books = answer.parts[0].data
    return [
        {"id": payment, "result": payment in books["settled"], "weight": amount}
        for payment, amount in books["payments"].items()
    ]
