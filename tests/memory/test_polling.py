"""A poll passes over what has not changed, and misses nothing that has."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest

from tensorgate.core.servable import Call, run_blocking
from tensorgate.engine import ServerCore
from tensorgate.repository import disk
from tests.support.models import add, write
from tests.support.ovms import write_config
from tests.support.server import eventually

MODELS = 150


@pytest.fixture(autouse=True)
def files_count_as_old(monkeypatch):
    monkeypatch.setattr(disk, "COARSE_CLOCK_S", 0)


@pytest.fixture
def listings(monkeypatch):
    listed, scandir = Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.update([str(folder)]) or scandir(folder))
    return listed


def dormant(folder):
    return ServerCore(folder, poll_seconds=0, memory_budget=2**40)


def poll(engine):
    for thread in engine.repository.poll():
        thread.result()


def test_a_poll_examines_only_a_few_unchanged_models_and_each_in_its_turn(tmp_path, listings):
    for number in range(MODELS):
        write(tmp_path / f"m{number}/1/model.onnx", add())
    with dormant(tmp_path) as engine:
        seen = set()
        for _ in range(-(-MODELS // disk.RESCANS_PER_POLL)):
            listings.clear()
            poll(engine)
            versions = {folder for folder in listings if folder.endswith("/1")}
            assert len(versions) == disk.RESCANS_PER_POLL
            seen |= versions
        assert len(seen) == MODELS


def test_a_folder_of_model_files_is_not_listed_once_for_each(tmp_path, listings, monkeypatch):
    monkeypatch.setattr(disk, "CROWDED_LISTING_S", 1e6)
    for number in range(MODELS):
        write(tmp_path / f"m{number}.onnx", add())
    with dormant(tmp_path) as engine:
        assert len(engine.catalog.entries) == MODELS
        assert listings[str(tmp_path)] < 5


def overwrite_keeping_the_folder_time(folder):
    (folder / "m/1/model.onnx").write_bytes(add(2))


def swap_a_link(folder):
    write(folder / ".new/1/model.onnx", add(2))
    (folder / ".link").symlink_to(".new")
    os.replace(folder / ".link", folder / "m")  # noqa: PTH105


def replace_the_version(folder):
    write(folder / "m/2/model.onnx", add(2))
    shutil.rmtree(folder / "m/1")


@pytest.mark.parametrize("change", [overwrite_keeping_the_folder_time, swap_a_link, replace_the_version])
@pytest.mark.parametrize("source", ["", "config.json"])
def test_a_change_is_seen_without_waiting_for_a_turn(tmp_path, monkeypatch, change, source):
    def answer():
        poll(engine)
        with engine.lease("m", None, Call(blocking=True)) as model:
            return run_blocking(model.infer({"x": np.zeros((1, 1), np.float32)}))["y"].item()

    monkeypatch.setattr(disk, "RESCANS_PER_POLL", 0)
    os.utime(write(tmp_path / ".old/1/model.onnx", add(1)), (1, 1))
    (tmp_path / "m").symlink_to(".old")
    write_config(tmp_path / "config.json", {"name": "m", "base_path": "m"})
    with ServerCore(tmp_path / source, poll_seconds=0) as engine:
        assert (answer(), answer()) == (1, 1)
        change(tmp_path)
        eventually(lambda: answer() == 2)


def test_a_file_changed_just_now_proves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "COARSE_CLOCK_S", 1e6)
    monkeypatch.setattr(disk, "RESCANS_PER_POLL", 0)
    file, seen = write(tmp_path / "m.onnx", add()), disk.Disk().changes
    first = seen.mark(str(file))
    seen.next_poll()
    assert seen.mark(str(file)) is not first
