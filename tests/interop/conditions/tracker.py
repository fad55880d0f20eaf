"""An MCP server on each HTTP transport, and a client that tries three calls over each."""

import asyncio
import contextlib
import sys

import uvicorn
from mcp import Client
from mcp.client.sse import sse_client
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.routing import Mount

URL = "https://mcp.test:8443"


def tracker():
    server = MCPServer("tracker", log_level="ERROR")

    def note(call):
        with open("calls", "a") as calls:
            print(call, file=calls)

    @server.tool()
    def get_issue(project: str) -> str:
        note(f"get {project}")
        return f"an issue of {project}"

    @server.tool()
    def delete_project(project: str) -> str:
        note(f"delete {project}")
        return "deleted"

    return server


def serve(certificate, key):
    streaming, plain = tracker(), tracker()
    routes = [
        Mount("/stream", streaming.streamable_http_app(host="mcp.test")),
        Mount("/json", plain.streamable_http_app(host="mcp.test", json_response=True)),
        Mount("/old", tracker().sse_app(host="mcp.test")),
    ]

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with streaming.session_manager.run(), plain.session_manager.run():
            yield

    app = Starlette(routes=routes, lifespan=lifespan)
    uvicorn.run(app, port=8443, ssl_certfile=certificate, ssl_keyfile=key, log_level="error")


async def call():
    for client in [
        Client(f"{URL}/stream/mcp"),
        Client(f"{URL}/stream/mcp", mode="legacy"),
        Client(f"{URL}/json/mcp", mode="legacy"),
        Client(sse_client(f"{URL}/old/sse"), mode="legacy"),
    ]:
        async with client:
            print(*(tool.name for tool in (await client.list_tools()).tools))
            for name, project in [("get_issue", "widgets"), ("get_issue", "payroll"), ("delete_project", "widgets")]:
                result = await client.call_tool(name, {"project": project})
                print(str(result.is_error).lower(), result.content[0].text)


if sys.argv[1] == "serve":
    serve(*sys.argv[2:])
else:
    asyncio.run(call())
