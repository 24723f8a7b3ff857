"""A real socket, whose client stops reading."""

import asyncio
import socket
from functools import partial

import uvicorn
from starlette.requests import Request

from triton_omni.serving.openai.http.connection import Connection
from triton_omni.serving.openai.http.uploads import Uploads
from triton_omni.settings import Settings

REQUEST = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n" + bytes(1000)


async def stream(scope, receive, send):
    """More than the kernel's buffers take."""
    await Request(scope, receive).body()
    await send({"type": "http.response.start", "status": 200})
    for _ in range(32):
        await send({"type": "http.response.body", "body": bytes(1 << 20), "more_body": True})
    await send({"type": "http.response.body"})


def test_a_client_that_never_reads_gives_its_share_of_the_budget_back():
    async def until(holds):
        while not holds():
            await asyncio.sleep(0.01)

    async def run(listener, client):
        uploads, protocol = Uploads(stream, Settings()), partial(Connection, 0.05)
        config = uvicorn.Config(uploads, http=protocol, ws="none", lifespan="off", log_config=None)
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            client.sendall(REQUEST)
            await asyncio.wait_for(until(lambda: uploads.budget.held == 1000), 20)
            await asyncio.wait_for(until(lambda: not uploads.budget.held), 20)
            await asyncio.wait_for(until(lambda: not server.server_state.connections), 20)
        finally:
            client.close()
            server.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(run(listener, socket.create_connection(listener.getsockname())))
