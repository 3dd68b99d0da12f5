"""The examples of docs/serving.md, against plain runs of the same models."""

import contextlib
import http.client
import json
import runpy
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import TIMEOUT, MiB, wait_until
from harness.groups import HOST

pytestmark = pytest.mark.pytorch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_service_rolls_out_new_weights_and_no_request_fails(box, stack):
    def publish(number):
        import io

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLES / "rolling_service.py"))["publish"](number)
        return json.loads(printed.getvalue())

    def ask():
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=4 * TIMEOUT)
        with contextlib.closing(connection):
            connection.request("GET", "/hello")
            response = connection.getresponse()
            assert response.status == 200
            return json.load(response)

    def keep_asking():
        while not done.is_set():
            answers.append(ask())

    daemon = box.serve(cpu_capacity=22 * MiB)  # One release takes 10 MiB.
    publisher, answers, done = box.worker(), [], threading.Event()
    expected = [publisher(publish, 1)]
    listener = stack.enter_context(socket.create_server((HOST, 0)))
    command = [sys.executable, "-m", "uvicorn", f"--app-dir={EXAMPLES}", "--workers=2"]
    command += [f"--fd={listener.fileno()}", "--timeout-worker-healthcheck=120", "--no-access-log"]
    server = subprocess.Popen(
        [*command, "rolling_service:app"], env=box.env(), pass_fds=[listener.fileno()]
    )
    stack.callback(server.wait)
    stack.callback(server.terminate)
    assert ask() == pytest.approx(expected[0])
    wait_until(lambda: len(daemon.stats()["leases"]) == 3, "both workers to start")
    pids = {lease["pid"] for lease in daemon.stats()["leases"]}

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            for number in 2, 3, 4:
                if number == 4:
                    daemon.restart()
                expected.append(publisher(publish, number))
                wait_until(lambda: answers and answers[-1]["release"] == len(expected))
                box.wait_for_used(10 * MiB)  # Both workers have dropped the old release.
        finally:
            done.set()
        for client in clients:
            client.result()

    assert len({each["score"] for each in expected}) == 4
    assert all(each == pytest.approx(expected[each["release"] - 1]) for each in answers)
    assert {lease["pid"] for lease in daemon.stats()["leases"]} == pids
    server.terminate()
    server.wait(TIMEOUT)


def test_generators_sample_from_each_version_of_the_trainers_weights(box):
    def in_one_process():
        import torch

        example = runpy.run_path(str(EXAMPLES / "feed_generators.py"))
        torch.manual_seed(0)
        policy = example["make_policy"]()
        return [
            example["learn"](policy, [example["sample"](policy, 2 * step + n) for n in range(2)])
            for step in range(example["STEPS"])
        ]

    command = [sys.executable, EXAMPLES / "feed_generators.py"]
    printed = subprocess.check_output(command, env=box.env(), text=True, timeout=4 * TIMEOUT)
    rewards = box.worker()(in_one_process)
    assert printed.splitlines() == [f"step {n}: reward {r:.3f}" for n, r in enumerate(rewards)]
    assert rewards[0] < 0.2 and rewards[-1] > 0.8
    wait_until(lambda: box.daemon.stats()["bufferCount"] == 0)
