"""A web service whose workers share one model, and switch to each new release while they serve.

    python examples/rolling_service.py 1    # Publishes release 1.
    uvicorn --app-dir examples --workers 2 rolling_service:app &
    curl http://127.0.0.1:8000/hello
    python examples/rolling_service.py 2    # No request fails, and no worker restarts.

This example needs PyTorch and uvicorn. `memlease rm classifier` frees the weights afterwards.
"""

import asyncio
import json
import logging
import sys

import torch

import memlease as ml

NAME = "classifier"


def publish(number):
    torch.manual_seed(number)  # A real program would load its trained weights here.
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(256, 8192), torch.nn.Linear(8192, 1)).eval()
    release = {"number": number, "model": model}
    print(json.dumps(answer(release, "/hello")))  # A model that fails here is never published.
    ml.put(NAME, release, replace=True, timeout=60)


@torch.no_grad()
def answer(release, text):
    score = release["model"](torch.tensor([list(text.encode())]))
    return {"release": release["number"], "score": score.item()}


class Service:
    """A plain ASGI application. In FastAPI or Starlette, `run` would be the `lifespan`."""

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await self.run(receive, send)
            return
        # The request keeps this release until it is answered, even if a newer one arrives.
        body = json.dumps(await asyncio.to_thread(answer, self.release, scope["path"]))
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body.encode()})

    async def run(self, receive, send):
        await receive()
        updates = ml.aio.watch(NAME)
        self.release = (await anext(updates)).value  # The worker accepts no request before this.
        following = asyncio.create_task(self.follow(updates))
        await send({"type": "lifespan.startup.complete"})
        await receive()
        following.cancel()
        await send({"type": "lifespan.shutdown.complete"})

    async def follow(self, updates):
        while True:
            try:
                self.release = (await anext(updates)).value
            except Exception:
                logging.exception("cannot get a new release, so the current one stays")
                await asyncio.sleep(1)


app = Service()

if __name__ == "__main__":
    publish(int(sys.argv[1]))
