import pytest

from tests.support import models, tf_models
from tests.support.tfserving import config_text, connected, tfserving


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    vocabulary = models.write(tmp_path_factory.mktemp("words") / "words.txt", "red\ngreen\nblue\n")
    tf_models.estimator(folder / "estimator/7", vocabulary)
    tf_models.module(folder / "module/1", vocabulary)
    vocabulary.unlink()  # so that only the copies among the assets can be read
    tf_models.echo(folder / "echo/1")
    tf_models.with_tflite(folder / "both/1")
    for version in (0, 1, 2):
        tf_models.plus(folder / f"plus/{version:04}", version)
    models.write(folder / "add/1/model.onnx", models.add())
    return folder


@pytest.fixture(scope="package")
def keras_model(repository):
    return tf_models.keras_export(repository / "keras/1")


@pytest.fixture(scope="package")
def api(repository, keras_model, tmp_path_factory):
    """`tensorgate tfserving` over the whole repository, with its metrics on."""
    folder = tmp_path_factory.mktemp("config")
    listed = {path.name: path for path in repository.iterdir()}
    listed["plus"] = (
        listed["plus"],
        'model_version_policy { all {} } version_labels { key: "old" value: 1 }',
    )
    config = models.write(folder / "models.config", config_text(**listed))
    monitoring = models.write(folder / "monitoring.config", "prometheus_config { enable: true }")
    flags = [f"--model_config_file={config}", f"--monitoring_config_file={monitoring}"]
    with connected(tfserving(*flags)) as connection:
        yield connection
