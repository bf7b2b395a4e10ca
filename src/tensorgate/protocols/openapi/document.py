"""The OpenAPI document of one server: every route, and each model's own schema."""

from collections.abc import Iterable
from concurrent.futures import Future

from tensorgate import __version__
from tensorgate.config.server import ServerSettings
from tensorgate.protocols.openapi import kserve, routes
from tensorgate.protocols.openapi.bodies import Bodies
from tensorgate.protocols.openapi.models import ModelPaths
from tensorgate.protocols.openapi.parts import Json, Path
from tensorgate.repository.catalog import Catalog

MAX_MODELS = 50
"""In the whole document. Any one has a document of its own."""
MAX_VALUES = 1024
MAX_VALUES_ALONE = 2**18
"""In one input of an example: in the whole document, and in a model's own."""

_ABOUT = (
    "Every reply has an `X-Request-Id`, which repeats the request's. "
    "A request with `X-Server-Timing: 1` is told its phases in `Server-Timing`."
)


def document(catalog: Catalog, settings: ServerSettings, model: str | None = None) -> Json:
    """With `model`, only the operations that are about it. It takes no lease, so it loads nothing."""
    whole = _for_any_model(settings)
    if model is None:
        served = [(name, entry.latest) for name, entry in sorted(catalog.entries.items()) if entry.latest]
    elif latest := (entry := catalog.entry(model)).latest:
        served = [(model, latest)]
    else:
        raise entry.why_not(None, Future())
    if len(served) > MAX_MODELS:
        whole["info"]["description"] += (
            f" The first {MAX_MODELS} of {len(served)} models are here; add `?model=NAME` to see any one."
        )
    most_values, tags, its_paths = MAX_VALUES if model is None else MAX_VALUES_ALONE, [], set[str]()
    for number, (name, loaded) in enumerate(served[:MAX_MODELS]):
        description = loaded.servable.description
        if own := dict(ModelPaths(whole, name, f"model{number}", description, most_values)):
            _add(whole, f"Model {name}", own.items())
            tags.append({"name": f"Model {name}"})
        its_paths = {*own, *description.url_paths(name)}
    whole["tags"] = tags + whole["tags"]
    if model is not None:
        whole["paths"] = {path: item for path, item in whole["paths"].items() if path in its_paths}
        used = {tag for item in whole["paths"].values() for each in item.values() for tag in each["tags"]}
        whole["tags"] = [tag for tag in whole["tags"] if tag["name"] in used]
    return whole


def _for_any_model(settings: ServerSettings) -> Json:
    bodies = Bodies()
    groups = {
        "KServe": ("The v2 inference protocol, with Triton's extensions.", kserve.paths()),
        "OpenAI": ("Each of these under /v1 is also under /v3 and /v3/v1.", routes.openai_paths(bodies)),
        "TensorFlow Serving": ("Its REST API.", routes.tfserving_paths()),
        "MLflow": ("The routes of its scoring server.", routes.mlflow_paths()),
        "Text Embeddings Inference": ("Its routes for vectors and scores.", routes.tei_paths(bodies)),
        "Graphs": ("Any POST under /v3 or /v1 that has no other meaning.", routes.graph_paths()),
        "Operations": (
            "A change needs the admin key, if there is one.",
            routes.operator_paths(bodies, settings),
        ),
    }
    if settings.console:
        groups["Pages"] = "The console and this page.", routes.page_paths()
    whole: Json = {
        "openapi": "3.1.0",
        "info": {
            "title": "Tensorgate",
            "version": __version__,
            "description": _ABOUT,
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "tags": [{"name": tag, "description": about} for tag, (about, _) in groups.items()],
        "paths": {},
    }
    for tag, (_, paths) in groups.items():
        _add(whole, tag, paths)
    whole["components"] = {"schemas": kserve.schemas() | routes.schemas() | bodies.schemas}
    if settings.keys.api or settings.keys.admin:
        whole["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        whole["security"] = [{"key": []}]
    return whole


def _add(whole: Json, tag: str, paths: Iterable[Path]) -> None:
    for path, item in paths:
        whole["paths"].setdefault(path, {}).update(
            {key: each | {"tags": [tag]} for key, each in item.items()}
        )
