"""HandleReloadConfigRequest, and the paths that it may name."""

import asyncio

import pytest
from google.protobuf import text_format

from tensorgate.config.server import Dialect
from tensorgate.config.specs import ModelSpec
from tensorgate.config.tfserving import ModelList
from tensorgate.core.servable import Call
from tensorgate.engine import ServerCore
from tensorgate.protocols.tfserving.reload import Reloader, pb
from tensorgate.repository import repository
from tests.support.models import add, write
from tests.support.rollouts import ask, gated, put
from tests.support.server import eventually, serve
from tests.support.tfserving import config_text, connected, fails, tfserving

X = {"x": [[0.0]]}
LOADS = "/tensorflow/cc/saved_model/load_attempt_count"
NO_POLLS = "--file_system_poll_wait_seconds=0"
"""So that only the call under test changes what is served."""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    for path, amount in {"models/a/1": 1, "models/b/1": 2, "models/b/2": 3, "models-2/c/1": 4}.items():
        write(folder / path / "model.onnx", add(amount))
    write(folder / "models/broken/1/model.onnx", b"broken")
    (folder / "models/link").symlink_to(folder / "models-2/c")
    write(folder / "key", "secret\n")
    return folder / "models"


@pytest.fixture(scope="module")
def shared(root):
    flags = ["--model_name=a", f"--model_base_path={root}/a", NO_POLLS]
    with connected(tfserving(*flags)) as connection:
        yield connection


@pytest.fixture
def api(shared, root):
    shared.reload(config_text(a=root / "a"))
    return shared


def test_the_list_replaces_the_models_before_the_call_returns(api, root):
    reply = api.reload(config_text(b=(root / "b", "model_version_policy { all {} }")), metric_names=[LOADS])
    assert [(metric.name, metric.int64_value_increase) for metric in reply.metric] == [(LOADS, 2)]
    assert api.predict("b", X) == {"y": [[3]]}
    assert api.states("a") == {1: "END"}
    with fails("NOT_FOUND", "Latest(a)"):
        api.predict("a", X)


def test_the_call_waits_for_a_new_model_that_a_poll_began_to_load(tmp_path, monkeypatch):
    def after_a_poll(**options):
        eventually(engine.repository.poll)  # until one has read the list, and so has work
        eventually((tmp_path / "begun").exists)
        sync(**options)
        (tmp_path / "go").touch()

    put(tmp_path / "m", 1, gated(tmp_path))
    request, call = pb.ReloadConfigRequest(), Call()
    text_format.Parse(config_text(m=tmp_path / "m"), request.config)
    call.admin = True
    with ServerCore(ModelList(ModelSpec(name="")), poll_seconds=0) as engine:
        sync = engine.repository.sync
        monkeypatch.setattr(engine.repository, "sync", after_a_poll)
        monkeypatch.setattr(repository, "SLOW_LOAD_S", 0.01)
        asyncio.run(Reloader(engine, Dialect.TFSERVING).reload(request.SerializeToString(), call))
        assert ask(engine, 5) == (1, 5)


def test_a_label_may_name_only_an_available_version(api, root):
    api.reload(config_text(a=(root / "a", 'version_labels { key: "stable" value: 1 }')))
    with fails("FAILED_PRECONDITION", "version 2"):
        api.reload(config_text(a=(root / "a", 'version_labels { key: "stable" value: 2 }')))
    assert api.predict("a", X, version="stable") == {"y": [[1]]}


def test_the_flag_frees_new_labels_but_not_moves():
    models = ModelList(ModelSpec(name=""), free_labels=True)
    models.current = [ModelSpec(name="m", labels={"stable": 1})]
    models.check_labels([ModelSpec(name="m", labels={"stable": 1, "next": 2})], lambda name: {1})
    with pytest.raises(Exception, match="'stable' names version 2"):
        models.check_labels([ModelSpec(name="m", labels={"stable": 2})], lambda name: {1})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (None, "no model_config_list"),
        ('config { name: "b" base_path: "b" model_platform: "tensorflow" }', "absolute"),
        ('config { name: "b" base_path: "/b" }', "model_platform is ''"),
        ('config { name: "b" base_path: "/b" model_platform: "torch" }', "'torch'"),
        ('config { name: "b" base_path: "/b" model_type: TENSORFLOW logging_config {} }', "logging_config"),
        ('config { name: "b" base_path: "/b" model_type: TENSORFLOW }' * 2, "twice"),
    ],
)
def test_an_invalid_list_changes_nothing(api, entries, cause):
    with fails("INVALID_ARGUMENT", cause):
        api.reload(f"model_config_list {{ {entries} }}" if entries else "")
    assert api.states("a") == {1: "AVAILABLE"}


@pytest.mark.parametrize(("name", "code"), [("broken", "UNKNOWN"), ("absent", "NOT_FOUND")])
def test_a_new_model_that_does_not_load_is_the_calls_status(api, root, name, code):
    with fails(code, name):
        api.reload(config_text(b=root / "b", **{name: root / name}))
    assert api.predict("b", X) == {"y": [[3]]}


@pytest.mark.parametrize("path", ["-2/c", "/../models-2/c", "/link"])
def test_with_no_admin_key_a_path_outside_the_roots_is_refused(api, root, path):
    with fails("PERMISSION_DENIED", "outside"):
        api.reload(config_text(c=f"{root}{path}"))
    assert api.states("a") == {1: "AVAILABLE"}


def test_once_there_is_an_admin_key_the_call_needs_it_and_may_name_any_path(root):
    flags = ["--model_name=a", f"--model_base_path={root}/a", f"--admin_key_file={root.parent}/key"]
    with connected(tfserving(*flags, NO_POLLS)) as api:
        with fails("UNAUTHENTICATED", "admin key"):
            api.reload(config_text(b=root / "b"))
        assert api.states("a") == {1: "AVAILABLE"}
        api.reload(config_text(c=f"{root}-2/c"), key="secret")
        assert api.predict("c", X) == {"y": [[4]]}


@pytest.mark.parametrize(
    ("configured", "given", "named", "allowed"),
    [
        ("/m", [], "/m/1", True),
        ("/m", [], "/other", False),
        ("/models/m", ["/data"], "/models/n", False),
        ("/models/m", ["/data"], "/data/n", True),
        ("s3://bucket/models/m", [], "s3://bucket/models/n", True),
        ("s3://bucket/models/m", [], "s3://bucket/models/../n", False),
        ("s3://bucket", [], "s3://other/m", False),
    ],
)
def test_the_roots_are_never_a_whole_disk_or_another_bucket(configured, given, named, allowed):
    models = ModelList(ModelSpec(name=""), given)
    models.trust([ModelSpec(name="m", location=configured)])
    assert models.may_name(named) == allowed


def test_a_folder_that_anyone_may_write_to_is_no_root(tmp_path):
    tmp_path.chmod(0o1777)
    models = ModelList(ModelSpec(name=""))
    models.trust([ModelSpec(name="m", location=f"{tmp_path}/m")])
    assert [models.may_name(f"{tmp_path}/{name}") for name in ("m/1", "planted")] == [True, False]


def test_under_serve_it_takes_over_from_the_sources(root):
    with connected(serve(root / "a", "--poll-seconds", 0)) as api:
        with fails("PERMISSION_DENIED"):
            api.reload(config_text(c=f"{root}-2/c"))
        reply = api.reload(config_text(a=root / "a", b=root / "b"), metric_names=[LOADS])
        assert reply.metric[0].int64_value_increase == 1
        assert [api.predict(name, X)["y"] for name in "ab"] == [[[1]], [[3]]]
