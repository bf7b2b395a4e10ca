"""Decisions outlast a restart, are shared between servers, and survive a disk that will not take them."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorgate
from tensorgate.cli import main
from tensorgate.config.rollouts import Label, Promote, Rollback, Steer, state_folder
from tensorgate.repository.reconciler import Reconciler
from tensorgate.repository.rollouts.state_file import Held, OnTrial, Promoted, StateFile
from tests.support import tfserving
from tests.support.ovms import ovms, write_config
from tests.support.rollouts import ask, command, engine_for, good, held, nan_above_3, put, renamed, status
from tests.support.server import eventually, serve


def hold_for_nan(engine, folder, version=2):
    ask(engine, 5)
    put(folder, version, nan_above_3())
    engine.reload()
    assert held(engine) == {version: "nan"}


def poll(*engines):
    for engine in engines * 2:
        engine.repository.sync()


def answer(server):
    return server.http.post("/v1/models/m:predict", json={"inputs": [5]}).json()["outputs"][0]


def test_a_hold_follows_the_content_of_the_files_and_ends_with_it(folder, tmp_path):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder)
    (folder / "2/model.onnx").touch()
    (tmp_path / "link").symlink_to(folder)
    with engine_for(f"m={tmp_path / 'link'}") as engine:
        (folder / "2/model.onnx").touch()
        engine.reload()
        assert (ask(engine, 5), held(engine)) == ((1, 1), {2: "nan"})
    put(folder, 2, good(2))
    with engine_for(folder) as engine:
        assert (ask(engine, 5), held(engine)) == ((2, 2), {})


def test_another_source_of_the_same_name_shares_nothing(folder, tmp_path):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder)
    with engine_for(shutil.copytree(folder, tmp_path / "other/m")) as engine:
        assert status(engine)["default"] == 2


def test_a_rollback_stays_with_its_source_when_a_name_is_pointed_elsewhere(folder, tmp_path):
    def point_at(path):
        return write_config(tmp_path / "config.json", {"name": "m", "base_path": path})

    put(folder, 2, good(2))
    shutil.copytree(folder, tmp_path / "other")
    (tmp_path / "link").symlink_to(folder)
    with engine_for(point_at("m")) as engine:
        command(engine, Rollback())
        for path, version in (("link", 1), ("other", 2), ("m", 1)):
            point_at(path)
            engine.reload()
            assert status(engine)["serving"] == [version]


def test_a_rollback_passes_to_new_files_but_not_to_a_new_folder(folder):
    put(folder, 2, good(2))
    with engine_for(folder) as engine:
        command(engine, Rollback())
    put(folder, 2, good(3))
    with engine_for(folder) as engine:
        assert ask(engine, 0) == (1, 1)
    put(folder, ".new", good(4))
    shutil.rmtree(folder / "2")
    (folder / ".new").rename(folder / "2")
    with engine_for(folder) as engine:
        assert ask(engine, 0) == (2, 4)


def test_a_hold_waits_for_a_version_that_is_copied_in_after_the_start(folder):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder)
    shutil.rmtree(folder / "2")
    with engine_for(folder) as engine:
        assert held(engine) == {}
        put(folder, 2, nan_above_3())
        engine.reload()
        assert held(engine) == {2: "nan"}


def test_decisions_hold_in_a_folder_that_is_filled_again_from_the_highest_version_down(folder, tmp_path):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder)
        put(folder, 3, good(3))
        engine.reload()
        command(engine, Rollback())
    origin = folder.rename(tmp_path / "origin")
    shutil.copytree(origin / "3", folder / "3")
    with engine_for(folder) as engine:
        for version in "21":
            assert ask(engine, 5) == (3, 3)  # for want of any other
            shutil.copytree(origin / version, folder / version)
            engine.reload()
        assert (ask(engine, 5), held(engine)) == ((1, 1), {2: "nan", 3: "operator"})
    with engine_for(folder) as engine:
        assert (ask(engine, 5), held(engine)) == ((1, 1), {2: "nan", 3: "operator"})


def test_the_only_files_stay_held_for_a_fault_and_not_for_a_new_signature(folder):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder, version=1)
    with engine_for(folder) as engine:
        engine.check_usable(patient=True)
        assert (status(engine)["serving"], engine.can_answer()) == ([], False)
        assert command(engine, Promote())["serving"] == [1]
        ask(engine, 1)
        put(folder, 1, renamed())
        engine.reload()
        assert held(engine) == {1: "signature"}
    with engine_for(folder) as engine:
        assert ask(engine, 4, key="z") == (1, 4)


def test_labels_and_a_steered_trial_outlast_a_restart_and_so_does_the_promotion(folder):
    with engine_for(folder) as engine:
        command(engine, Label("first", 1))
        put(folder, 2, good(2))
        engine.reload()
    with engine_for(folder, canary_percent=50) as engine:
        put(folder, 3, good(3))
        engine.reload()
        command(engine, Steer(0))
    for settings in ({"canary_percent": 50}, {}):
        with engine_for(folder, **settings) as engine:
            trial = status(engine)["trial"]
            assert (trial["version"], trial["baseline"], trial["percent"]) == (3, 2, 0)
            assert (ask(engine, 0), ask(engine, 0, version="first")) == ((2, 2), (1, 1))
    with engine_for(folder, canary_percent=50) as engine:
        command(engine, Promote())
    with engine_for(folder, canary_percent=50) as engine:
        assert (status(engine)["serving"], status(engine)["trial"]) == ([1, 3], None)


def test_live_servers_follow_each_others_holds_promotions_and_rollbacks(folder):
    with engine_for(folder) as one, engine_for(folder) as other:
        hold_for_nan(one, folder)
        poll(other)
        assert (ask(other, 5), held(other)) == ((1, 1), {2: "nan"})
        command(other, Promote(2))
        poll(one, other)  # although the first has a sample that would hold it back again
        assert [status(each)["serving"] for each in (one, other)] == [[2], [2]]
        command(one, Rollback())
        poll(other, one)
        assert [(ask(each, 5), held(each)) for each in (one, other)] == [((1, 1), {2: "operator"})] * 2


def test_live_servers_share_a_trial_and_its_end(folder):
    with engine_for(folder, canary_percent=1) as one, engine_for(folder, canary_percent=1) as other:
        put(folder, 2, good(2))
        one.reload()
        command(one, Steer(100))
        poll(other)
        assert ask(other, 0) == (2, 2)
        command(other, Promote())
        poll(one)
        assert (status(one)["serving"], status(one)["trial"]) == ([2], None)


def test_no_update_is_lost_when_servers_decide_at_once(folder):
    def label(engine, prefix):
        for number in range(15):
            assert command(engine, Label(f"{prefix}{number}", 1))["durable"]

    with engine_for(folder) as one, engine_for(folder) as other, ThreadPoolExecutor() as pool:
        list(pool.map(label, (one, other), "ab"))
    with engine_for(folder) as engine:
        assert len(status(engine)["labels"]) == 30


def test_a_status_shows_no_decision_that_nobody_has_tried_to_store(folder, monkeypatch):
    with engine_for(folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Reconciler, "_complete", lambda _: None)  # as if the deciding thread were held up
            assert command(engine, Label("stable", 1))["durable"]
        with engine_for(folder) as other:
            assert status(other)["labels"] == {"stable": 1}


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("weaker", "stronger"),
    [
        (OnTrial(1, 10, False), Promoted(by_operator=False)),
        (Promoted(by_operator=False), Held("trial", "it failed")),
        (Held("nan", "it gave NaN"), Promoted(by_operator=True)),
    ],
)
def test_of_two_decisions_made_at_once_the_stronger_stands(tmp_path, weaker, stronger, swap):
    files = [StateFile(tmp_path, "source", "m") for _ in range(3)]
    for file, entry in zip(files, (stronger, weaker) if swap else (weaker, stronger), strict=False):
        file.note({2: entry})
    for file in files:
        file.exchange()
    files[0].exchange()
    assert files[swap].take_news() == files[2].take_news() == {2: stronger}


def test_a_state_file_that_is_spoilt_under_a_live_server_is_written_anew(folder):
    with engine_for(folder) as engine:
        hold_for_nan(engine, folder)
        [file] = state_folder().glob("*.json")
        file.write_text("{")
        poll(engine)
    with engine_for(folder) as engine:
        assert held(engine) == {2: "nan"}


def test_a_rollback_on_a_full_disk_takes_effect_says_so_and_is_stored_later(folder, capsys):
    put(folder, 2, good(2))
    draft = StateFile(state_folder(), os.path.realpath(folder), "m")._path.with_suffix(".new")
    draft.parent.mkdir(parents=True)
    draft.symlink_to("/dev/full")
    with serve(folder, "--poll-seconds", 0) as server:
        assert main(["rollout", "rollback", "m", "--url", server.address]) == 0
        assert "not yet durable, so a restart would forget it: No space left" in capsys.readouterr().out
        assert (answer(server), server.http.get("/v2/rollouts/m").json()["durable"]) == (1, False)
        assert 'tensorgate_rollout_not_durable{model="m",version="1"} 1' in server.http.get("/metrics").text
        draft.unlink()
        eventually(lambda: server.http.get("/v2/rollouts/m").json()["durable"])
        server.stop(signal.SIGKILL)
    with tensorgate.Engine(folder) as engine:
        assert engine.infer("m", {"x": [5]})["y"] == 1


def test_a_home_that_cannot_be_written_stops_nothing(folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative, and so ignored")
    monkeypatch.setenv("HOME", os.devnull)
    put(folder, 2, good(2))
    with engine_for(folder) as engine:
        assert status(engine)["durable"]
        reply = command(engine, Rollback())
        assert (reply["serving"], reply["durable"], reply["storage_error"]) == ([1], False, "Not a directory")


@pytest.mark.system
def test_a_rollback_under_one_command_binds_the_others(folder):
    put(folder, 2, good(2))
    with serve(folder, "--workers", 2) as workers, ovms("--model_name", "m", "--model_path", folder) as other:
        assert workers.http.post("/v2/rollouts/m/rollback").json()["durable"]
        eventually(lambda: answer(other) == 1)
    with tfserving.tfserving("--model_name=m", f"--model_base_path={folder}") as server:
        assert answer(server) == 1
