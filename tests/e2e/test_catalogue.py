"""The catalogue is damaged, missing or cannot be written, and no swap file is lost."""

import contextlib
import os
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.daemon import cli
from harness.inside import has_pattern, pattern
from memlease_server.restart.catalogue import path_in

pytestmark = pytest.mark.operations


def serve(box, **flags):
    return box.serve(gpu_capacity=0, supervise=False, **flags)


def catalogue_of(daemon):
    return path_in(daemon.swap_dir, daemon.address)


def start_and_fail(daemon):
    result = cli("serve", "--runtime-dir", daemon.address, "--swap-dir", daemon.swap_dir)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xa5" * 3000)


def alter_a_record(path):
    path.write_bytes(path.read_bytes().replace(b'"offset":0', b'"offset":8'))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def swap_out_many(box):
    """Gives what should be there afterwards: by name, the seed of its bytes."""
    with box.client(tenant="a") as client:
        for seed in range(8):
            client.put(str(seed), pattern(9000, seed)).swap_out()
        client.delete("0")
        client.put("1", pattern(9000, 100), replace=True).swap_out()
        client.put("temporary", pattern(9000), persistent=False).swap_out()
    wait_until(lambda: not box.daemon.stats()["leases"])
    return {str(seed): seed for seed in range(2, 8)} | {"1": 100}


def check(box, expected):
    with box.client(tenant="a") as client:
        assert {each.name for each in client.list_buffers()} == expected.keys()
        for name, seed in expected.items():
            assert has_pattern(client.get(name), seed)
            client.delete(name)
    wait_until(lambda: not box.daemon.swap_files())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: overwrite(path, 0),
        lambda path: overwrite(path, 8192),
        lambda path: os.truncate(path, 0),
        alter_a_record,
    ],
    ids=["header", "page", "emptied", "record"],
)
def test_a_damaged_catalogue_is_set_aside_and_rebuilt_from_the_swap_files(box, damage):
    daemon, expected = serve(box), swap_out_many(box)
    daemon.stop()
    damage(catalogue_of(daemon))
    damaged = catalogue_of(daemon).read_bytes()
    daemon.start()
    assert "the catalogue is damaged" in daemon.log
    daemon.restart()
    assert [each.read_bytes() for each in daemon.swap_dir.glob("*.damaged-*.db")] == [damaged]
    check(box, expected)


@pytest.mark.parametrize("reboot", [False, True])
@pytest.mark.parametrize("damage", [halve, os.remove, lambda path: overwrite(path, 40)])
def test_a_damaged_log_is_noticed(box, damage, reboot):
    """SQLite reads it as an earlier state, in which some of the files are nobody's."""
    daemon, expected = serve(box), swap_out_many(box)
    daemon.stop(signal.SIGKILL)
    damage(Path(f"{catalogue_of(daemon)}-wal"))
    if reboot:
        shutil.rmtree(daemon.address)
    daemon.start()
    assert "rebuilt from the swap files" in daemon.log
    check(box, expected)


def test_a_lost_catalogue_takes_only_its_own_files_from_a_shared_directory(box):
    other = serve(box)
    box.client().put("other's", pattern(MiB, 9)).swap_out()
    other.stop()
    daemon, expected = serve(box, swap_dir=other.swap_dir), swap_out_many(box)
    daemon.stop()
    shutil.rmtree(daemon.address)
    catalogue_of(daemon).unlink()
    daemon.start()
    assert box.client().list_buffers() == []
    other.start()
    with ml.Client(other.address) as client:
        assert has_pattern(client.get("other's"), 9)
        client.delete("other's")
    check(box, expected)


def test_a_file_that_says_nothing_of_itself_is_never_removed(box):
    daemon = serve(box)
    box.client().put("x", pattern(MiB)).swap_out()
    (file,) = daemon.swap_files()
    unknown = file.with_name(file.name.partition("-")[0] + "-0123456789abcdef.swap")
    unknown.write_bytes(file.read_bytes())  # A footer is valid only under its file's name.
    daemon.restart()
    box.client().delete("x")
    daemon.restart(signal.SIGTERM)
    assert unknown.name in daemon.log and daemon.swap_files() == [unknown]


def test_a_catalogue_of_a_newer_release_is_left_alone(box):
    daemon = serve(box)
    box.client().put("x", pattern(MiB)).swap_out()
    daemon.stop()
    with contextlib.closing(sqlite3.connect(catalogue_of(daemon))) as db:
        db.execute("PRAGMA user_version = 99")
    before = {path: path.read_bytes() for path in daemon.swap_dir.iterdir()}
    assert "format 99, from a newer release" in start_and_fail(daemon)
    assert {path: path.read_bytes() for path in daemon.swap_dir.iterdir()} == before


@pytest.fixture
def small_disk(box, need):
    """A state directory on a file system of its own, and a way to run commands beside it."""
    need("root", os.geteuid() == 0)
    state = box.folder / "state"
    state.mkdir()
    mount = f'mount -t tmpfs -o size=1m none {state} && exec "$@"'
    mounter = box.bare_worker(prefix=["unshare", "--mount", "sh", "-c", mount, "-"])
    beside = ["nsenter", f"--mount=/proc/{mounter(os.getpid)}/ns/mnt"]
    return state, mounter, serve(box, prefix=beside, state_dir=state)


@pytest.mark.parametrize("trouble", ["mount -o remount,ro {0}", "! cat /dev/zero 2>&- >{0}/fill"])
def test_a_state_directory_that_cannot_be_written_stops_the_start(box, small_disk, trouble):
    state, shell, daemon = small_disk
    box.client().put("x", pattern(MiB)).swap_out()
    daemon.stop()
    assert shell(os.system, trouble.format(state)) == 0
    with pytest.raises(AssertionError, match=r"cannot write the catalogue .* --state-dir"):
        daemon.start()
    assert shell(os.system, f"mount -o remount,rw {state} && rm -f {state}/fill") == 0
    daemon.start()
    assert has_pattern(box.client().get("x"))


def test_a_state_directory_that_fills_up_stops_nobody(box, small_disk):
    (state, shell, daemon), client = small_disk, box.client()
    client.put("before", pattern(MiB)).swap_out()
    shell(os.system, f"cat /dev/zero 2>&- >{state}/fill")
    views = [client.put(str(number), bytes([number])).view() for number in range(20)]
    client.put("during", pattern(MiB, 1)).swap_out()
    assert "full" in daemon.stats()["catalogueError"] and "Make room there" in daemon.log
    shell(os.remove, state / "fill")
    wait_until(lambda: not daemon.stats()["catalogueError"])
    daemon.restart()
    assert has_pattern(client.get("before")) and has_pattern(client.get("during"), 1)
    assert bytes(box.client().get("19")) == bytes(views[19])
