"""Buffers from a shell: `memlease ls`, `rm`, `put` and `get`, and grpcurl."""

import contextlib
import io
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import memlease as ml
from harness import TIMEOUT, MiB
from harness.daemon import MEMLEASE
from harness.inside import pattern
from memlease_common.drivers.ram import host_memory

pytestmark = pytest.mark.operations

ROOT = Path(__file__).parents[2]

WEIGHTS = {
    "bias": np.arange(3, dtype="float64"),
    "count": np.array(7, "int32"),
    "eight": np.array([1, 2, 3], ml_dtypes.float8_e4m3fn),
    "empty": np.zeros((0, 2), "int16"),
    "half": np.array([[1.5, -2]], ml_dtypes.bfloat16),
    "mask": np.array([True, False]),
}


def facts(value):
    if isinstance(value, dict):
        return {key: facts(array) for key, array in value.items()}
    return value.dtype, value.shape, value.tobytes()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def safetensors_with(data=bytes(8), **changes):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}})
    return struct.pack("<Q", len(header)) + header.encode() + data


def test_a_safetensors_file_goes_in_and_comes_back(box, run, device):
    def command(*arguments):
        if device == "cpu":
            return run(*arguments)
        done = box.cli(*arguments)  # This process has no GPU.
        return done.returncode, done.stdout + done.stderr

    source, target = box.folder / "in.safetensors", box.folder / "out.safetensors"
    safetensors.numpy.save_file(WEIGHTS, source, metadata={"format": "pt"})
    _, output = command("put", "weights", source.name, "--device", device)
    assert re.fullmatch(f"put .* on {device} as weights\n", output)
    assert box.used() > 0
    assert command("get", "weights", target.name)[0] == 0
    assert target.read_bytes() == source.read_bytes()


def test_python_gets_the_tensors_of_a_file(box, run):
    safetensors.numpy.save_file(WEIGHTS, "weights.safetensors")
    safetensors.numpy.save_file({}, "nothing.safetensors")
    for name, expected in ("weights", WEIGHTS), ("nothing", {}):
        assert run("put", name, f"{name}.safetensors")[0] == 0
        assert facts(box.client().get(name)) == facts(expected)


def test_an_npy_file_goes_in_and_comes_back(box, run):
    client = box.client()
    for array in (
        np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3)),
        np.zeros(2, [("a", "u1"), ("b", "U3")]),
        np.zeros((0, 3)),
        np.array(5),
    ):
        np.save("in.npy", array)
        assert run("put", "array", "in.npy", "--replace")[0] == 0
        assert run("get", "array", "out.npy")[0] == 0
        assert facts(client.get("array")) == facts(np.load("out.npy")) == facts(array)


def test_bytes_and_single_arrays_are_saved_too(box, run):
    client = box.client()
    client.put("bytes", b"abc")
    client.put("big-endian", np.arange(3, dtype=">i4"))
    assert run("get", "bytes", "a.npy")[0] == run("get", "big-endian", "b.safetensors")[0] == 0
    assert np.load("a.npy").tobytes() == b"abc"
    assert safetensors.numpy.load_file("b.safetensors")["big-endian"].tolist() == [0, 1, 2]


BAD_FILES = {
    "empty.npy": b"",
    "cut-header.npy": npy(np.ones(9))[:20],
    "cut-data.npy": npy(np.ones(9))[:-1],
    "garbled.npy": npy(np.ones(9)).replace(b"(9,)", b"(9,("),
    "pickled.npy": npy(np.array([None])),
    "empty.safetensors": b"",
    "cut-header.safetensors": safetensors_with()[:20],
    "cut-data.safetensors": safetensors_with(bytes(7)),
    "too-long.safetensors": safetensors_with(bytes(9)),
    "huge-header.safetensors": b"\xff" * 16,
    "wrong-shape.safetensors": safetensors_with(shape=[3]),
    "unknown-dtype.safetensors": safetensors_with(dtype="\x1b[2J"),
    "half-bytes.safetensors": safetensors_with(dtype="F4", shape=[17]),
    "weights.pt": b"",
    "missing.npy": None,
}


@pytest.mark.parametrize("file", BAD_FILES)
def test_a_bad_file_is_one_line_of_error_and_changes_nothing(box, run, file):
    if BAD_FILES[file] is not None:
        Path(file).write_bytes(BAD_FILES[file])
    client = box.client()
    client.put("name", b"old")
    status, output = run("put", "name", file, "--replace")
    assert status == 2
    assert output.startswith("memlease: ") and file in output and output[:-1].isprintable()
    assert client.get("name") == b"old"


def test_a_get_that_fails_leaves_the_old_file(box, run):
    client = box.client()
    client.put("dict", WEIGHTS)
    client.put("half", WEIGHTS["half"])
    client.put("text", np.array(["abc"]))
    for file in "old.npy", "old.safetensors":
        Path(file).write_text("old")
    for name, file, text in [
        ("missing", "old.npy", "no buffer 'missing'"),
        ("dict", "old.npy", "use .safetensors"),
        ("half", "old.npy", "use .safetensors"),
        ("text", "old.safetensors", "cannot write"),
        ("dict", "new.txt", "must end in"),
        ("dict", "nowhere/new.safetensors", "No such file"),
    ]:
        status, output = run("get", name, file)
        assert status and text in output
    assert [file.read_text() for file in Path().iterdir()] == ["old", "old"]


def test_a_saved_file_has_the_usual_permissions_or_those_of_the_file_it_replaces(box, run):
    box.client().put("name", np.ones(1))
    Path("usual").touch()
    assert run("get", "name", "a.npy")[0] == run("get", "name", "a.safetensors")[0] == 0
    assert len({file.stat().st_mode for file in Path().iterdir()}) == 1
    Path("a.npy").chmod(0o600)
    assert run("get", "name", "a.npy")[0] == 0
    assert Path("a.npy").stat().st_mode & 0o777 == 0o600


def test_put_refuses_a_taken_name_a_long_name_and_a_file_too_large(box, run):
    np.save("small.npy", np.ones(1))
    np.lib.format.open_memmap("large.npy", "w+", "u1", (1024 * MiB,))
    assert run("put", "taken", "small.npy")[0] == 0
    for name, file, expected, text in [
        ("taken", "small.npy", 1, "exists"),
        ("x" * 256, "small.npy", 2, "255 bytes"),
        ("large", "large.npy", 1, "1 GiB"),
    ]:
        status, output = run("put", name, file)
        assert status == expected and text in output
    assert [buffer.name for buffer in box.client().list_buffers()] == ["taken"]


def test_ls_lists_a_tenants_buffers_and_rm_deletes_them(box, run):
    client = box.client()
    client.put("kept", pattern(MiB))
    client.put("brief", b"", persistent=False)
    client.put("timed", b"", ttl=3600)
    box.client(tenant="red").put("other", b"", persistent=False)

    titles, brief, kept, timed, hint = (" ".join(row.split()) for row in run("ls")[1].splitlines())
    assert re.match(r"other tenants: .*\bred\b.* Pass --tenant", hint)
    assert titles == "NAME SIZE DEVICE STATE LASTS CREATOR AGE USED VERSION READERS"
    assert re.fullmatch(
        rf"kept 1 MiB cpu0 resident until deleted \S+:{os.getpid()} \d+s \d+s \d+ -", kept
    )
    assert "with its creator" in brief and "60m more" in timed
    listed = json.loads(run("ls", "--json", "--tenant", "red")[1])
    assert [buffer["name"] for buffer in listed["buffers"]] == ["other"]

    assert run("rm", "kept", "timed") == run("rm", "other", "--tenant", "red") == (0, "")
    status, output = run("rm", "kept", "brief")
    assert status == 1 and "no buffer 'kept'" in output
    assert client.list_buffers() == []


@pytest.mark.parametrize("name", ["../a/b", "[bold]x[/red] :smile:", "a\nb\x1b[2J\x9b", "--help"])
def test_an_odd_name_is_plain_text(box, run, name):
    np.save("in.npy", np.ones(1))
    outputs = [run("put", "--", name, "in.npy"), run("ls"), run("get", "--", name, "out.npy")]
    assert [status for status, _ in outputs] == [0, 0, 0]
    assert all(line.isprintable() for _, text in outputs for line in text.split("\n"))
    assert ascii(name)[1:-1] in outputs[1][1]
    assert json.loads(run("ls", "--json")[1])["buffers"][0]["name"] == name
    assert run("rm", "--", name) == (0, "")
    assert sorted(os.listdir()) == ["in.npy", "out.npy"]


def test_put_shows_its_progress_on_a_terminal(box):
    file = box.folder / "large.npy"
    np.lib.format.open_memmap(file, "w+", "u1", (65 * MiB,))[-1000:] = pattern(1000)
    screen, terminal = pty.openpty()
    command, shown = [*MEMLEASE, "put", "[large]", file], b""
    with subprocess.Popen(command, env=box.env(TERM="xterm"), stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # Which is how a terminal ends.
            while text := os.read(screen, 4096):
                shown += text
    os.close(screen)
    assert process.returncode == 0
    assert b"[large]" in shown and b"65.0/65.0 MiB" in shown
    assert np.array_equal(box.client().get("[large]")[-1000:], pattern(1000))


def test_the_grpcurl_commands_in_the_docs_work(box, need):
    need("grpcurl")
    page = (ROOT / "docs" / "other-languages.md").read_text()
    walk, delete, export = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (put_frame,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    define_call = walk.split("\n\n")[0]

    def shell(script):
        env = box.env(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        command = ["sh", "-ec", f"{define_call}\n{script}"]
        return subprocess.check_output(command, env=env, cwd=ROOT, text=True, timeout=TIMEOUT)

    answers = re.sub(r"}\n{", "},{", shell(walk))
    _, _, published, listed, read = json.loads(f"[{answers}]")
    assert listed["buffers"][0].items() > published["buffer"].items()
    assert read["data"] in walk
    client = box.client()
    assert f"`{client.get('pair')!r}`" in page
    shell(delete)
    with pytest.raises(ml.NotFoundError):
        client.get("pair")

    box.worker()(lambda: exec(put_frame, {}))
    assert f"`{shell(export).strip()}`" in page


def test_every_command_means_the_tenant_of_the_environment(box, run, monkeypatch):
    plain, blue = box.client(), box.client(tenant="blue")
    for client in plain, blue:
        client.put("w", b"1")

    monkeypatch.setenv("MEMLEASE_TENANT", "blue")
    assert run("swap", "out", "w")[0] == 0
    assert (plain.open("w").state, blue.open("w").state) == ("resident", "disk")
    assert " disk " in run("ls")[1] and " resident " in run("ls", "--tenant", "")[1]
    assert run("rm", "w")[0] == 0
    assert (len(plain.list_buffers()), blue.list_buffers()) == (1, [])
    assert len(box.client(tenant="").list_buffers()) == 1


def test_the_version_is_the_daemons(box, run):
    assert run("--version") == (0, f"memlease {box.daemon.stats()['version']}\n")


@pytest.mark.parametrize(
    ("encoding", "shown"), [("ascii", rb"\xe9\u6a21"), ("latin-1", b"\xe9\\u6a21")]
)
def test_commands_escape_what_the_terminal_cannot_show(box, encoding, shown):
    name, file = "\xe9\u6a21", box.folder / "\xe9\u6a21.npy"
    np.save(file, np.arange(3))
    env = box.env(PYTHONIOENCODING=encoding)
    for command in ["put", name, file], ["ls"], ["get", name, file]:
        assert shown in subprocess.check_output([*MEMLEASE, *command], env=env)


def test_a_share_is_of_the_memory_or_of_the_free_disk(box):
    daemon = box.serve(cpu_capacity="10%", pinned_capacity="5%", swap_capacity="1%")
    found = [daemon.pool_stats(name)["capacityBytes"] for name in ("cpu", "pinned_host", "disk")]
    wanted = [host_memory() / 10, host_memory() / 20, shutil.disk_usage(box.folder).free / 100]
    assert found == pytest.approx(wanted, rel=0.2)  # Other tests write to the disk meanwhile.


def test_a_quota_with_no_unit_is_refused(run):
    for command in ["quota", "team", "cpu", "8"], ["run", "--quota", "8", "false"]:
        status, printed = run(*command)
        assert status == 2 and "did you mean 8GiB?" in printed
