import os
import subprocess
import sys

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.runtime.card import Card
from narrowgauge.runtime.launch import Kernel, pointer


@gluon.jit
def store_one(out):
    gl.store(out, 1)


def build(capability=90):
    return Kernel(store_one, Card(capability, 132, 233472), (pointer(torch.int32),), (), warps=1).compiled.kernel


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["store_one.cubin", "store_one.json", "__grp__store_one.json"])
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda path: os.truncate(path, 0), id="empty"),
        pytest.param(lambda path: os.truncate(path, path.stat().st_size // 2), id="half"),
        pytest.param(lambda path: os.truncate(path, path.stat().st_size - 1), id="a byte short"),
        pytest.param(lambda path: path.write_bytes(bytes(path.stat().st_size)), id="zeros"),
        pytest.param(os.remove, id="gone"),
    ],
)
def test_a_damaged_entry_is_rebuilt(cache, name, damage):
    expected = build()
    (path,) = cache.glob(f"*/{name}")
    size = path.stat().st_size
    damage(path)
    assert build() == expected
    assert path.stat().st_size == size


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_a_whole_entry_is_reused(cache, capability):
    build(capability)
    (path,) = cache.glob("*/store_one.cubin")
    os.utime(path, (0, 0))
    build(capability)
    assert path.stat().st_mtime == 0


def race(cache, processes=8):
    """In a process of its own, which forks so that the racers need not each import PyTorch."""
    output = subprocess.run([sys.executable, __file__, str(processes)], capture_output=True, text=True, timeout=300)
    assert output.returncode == 0, output.stderr
    (path,) = cache.glob("*/store_one.cubin")
    assert output.stdout.split() == [path.read_bytes().hex()] * processes
    return path


def test_processes_fill_and_repair_one_cache_together(cache):
    path = race(cache)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert race(cache).stat().st_size == size


if __name__ == "__main__":
    import multiprocessing

    from triton.runtime.cache import triton_key

    count, context = int(sys.argv[1]), multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    triton_key()  # slow, and remembered, so the racers inherit it

    def racer(_):
        barrier.wait(120)
        return build().hex()

    with context.Pool(count) as pool:
        print(*pool.map(racer, range(count), chunksize=1))
