"""What the manual names exists, and what exists is in the manual."""

import argparse
import json
import re
import shlex
import tomllib
from importlib import import_module
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import jsonschema
import pytest
import yaml
from msgspec.structs import fields

from tensorgate.cli import COMMANDS, tfserving_flags
from tensorgate.cli.ovms import flags as ovms_flags
from tensorgate.config.ovms.entries import ALL_METRICS, ModelEntry
from tensorgate.core.metrics import lifecycle, prometheus, tfserving
from tensorgate.core.metrics.stats import Stats
from tests.docs.pages import ALL_PAGES, BLOCKS, CLAIMED, MANUAL, PAGES, ROOT, runs, words

NOT_RUN = {
    "docs/architecture.md#processes text": "a drawing",
    "README.md sh": "make installs packages; tests/test_demo.py runs the demo",
    "README.md#using-it sh": "a list of commands, each of which is run from its own page",
    "docs/c-api.md#building sh": "the build is slow, and tests/capi makes the same one",
    "docs/gguf.md sh": "installs a package and downloads a model; tests/gguf serves both kinds of source",
    "docs/images.md#lora-adapters json": "needs an adapter; tests/images serves such an entry",
    "docs/kubernetes.md#image sh": "needs Docker",
    "docs/kubernetes.md#chart sh": "needs a cluster",
    "docs/kubernetes.md#kserve yaml": "needs a cluster with KServe",
    "docs/memory.md#what-clients-see text": "its sizes are one host's; tests/memory provokes the refusal",
    "docs/models.md#pytorch json": "needs PyTorch; tests/pytorch serves such entries",
    "docs/observability.md#tensorgate-metrics promql": "needs Prometheus; its metrics' names are checked",
    "docs/observability.md#traces sh": "needs a collector; tests/ovms/test_tracing.py runs one",
    "docs/observability.md#traces text": "a drawing",
    "docs/operations.md#the-soak sh": "takes minutes; tests/soak runs the short soak",
    "docs/pipelines.md#checking-and-reloading sh": "tests/pipelines/test_example.py runs the same",
    "docs/pipelines.md#checking-and-reloading text": "that test compares its output with this block",
    "docs/python-models.md#requirements python": "needs an index; tests/python builds from local wheels",
    "docs/pull.md sh": "downloads and converts models, as tests/support/hub_models.py does once",
    "docs/ray.md sh": "needs a cluster; tests/cluster starts one",
    "docs/storage.md sh": "needs cloud accounts; tests/repository uses emulators",
    "docs/storage.md#hugging-face-hub sh": "downloads models; tests/test_hub.py uses a stand-in",
    "docs/tuning.md#lower-precision sh": "needs a real model; tests/measuring does the same with a small one",
    "examples/digits/README.md#training sh": "installs scikit-learn, and rewrites the example",
    "examples/embedded/README.md sh 2": "the build is slow, and tests/capi runs this program on its own",
    "examples/graph-detection/README.md sh": "tests/graphs/test_examples.py runs this server and client",
    "examples/graph-events/README.md sh": "tests/graphs/test_examples.py sends this block's curl line",
    "examples/graph-events/README.md text": "that test expects these events",
    "examples/pipeline/README.md#training sh": "installs scikit-learn, and rewrites the example",
    "examples/resnet/README.md sh": "exports 100 MB of weights; tests/openvino runs the example once",
    "examples/resnet/README.md sh 2": "likewise",
    "examples/resnet/README.md text": "likewise",
}
"""The `tensorgate` commands, flags, extras and make targets in these are checked all the same."""

OTHER_PROGRAMS = {"ray", "docker", "kubectl", "helm", "curl", "cc", "make", "python"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE = ROOT / "src/tensorgate"
COMMAND_LINES = [command for block in BLOCKS.values() for command, _ in block.commands()]
WHOLE_TEXT = "\n".join(page.text for page in MANUAL)


class Caught(Exception):
    pass


def parser_of(command):
    """The one that the command builds, caught before it parses anything."""

    def catch(parser, *_):
        raise Caught(parser)

    catching = patch.multiple(argparse.ArgumentParser, parse_known_args=catch, parse_intermixed_args=catch)
    with catching, pytest.raises(Caught) as caught:
        import_module(f"tensorgate.cli.{command}").main([])
    return caught.value.args[0]


def flags_of(command):
    """Every flag that the command declares, those of its subcommands and those hidden from --help too."""
    declare = argparse.Action.__init__
    with patch.object(argparse.Action, "__init__", autospec=True, side_effect=declare) as declared:
        parser_of(command)
    return {flag for call in declared.call_args_list for flag in call.args[0].option_strings}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@pytest.fixture(scope="module")
def flags():
    """By command. `ovms` takes either spelling of each, and knows some only to refuse them."""
    known = {command: flags_of(command) for command in COMMANDS}
    known["ovms"] |= {f"--{flag[2:].replace('-', '_')}" for flag in known["ovms"]}
    known["ovms"] |= {f"--{name}" for name in ovms_flags.UNSUPPORTED_FLAGS}
    return known


def test_every_block_is_run_or_listed_with_a_reason():
    for module in ("test_files", "test_sessions"):
        import_module(f"tests.docs.{module}")
    assert sorted(BLOCKS.keys() - CLAIMED) == sorted(NOT_RUN)


@pytest.mark.parametrize("line", [line for line in COMMAND_LINES if "tensorgate" in words(line)])
def test_a_command_line_is_accepted(line):
    command, *arguments = words(line)[words(line).index("tensorgate") + 1 :]
    if command == "ovms":
        ovms_flags.parse(arguments)
    elif command == "tfserving":
        tfserving_flags.check(tfserving_flags.make_parser().parse_args(arguments), [])
    else:
        parser_of(command).parse_args(arguments)


@runs("docs/ray.md#serve-deploy-and-kuberay yaml")
def test_the_ray_application_names_a_builder_and_arguments_that_serve_takes(blocks):
    (application,) = yaml.safe_load(blocks[0].text)["applications"]
    (tested,) = yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text())["applications"]
    assert application["import_path"] == tested["import_path"]
    assert parser_of("serve").parse_args(shlex.split(application["args"]["arguments"])).sources


@runs("docs/kubernetes.md#chart yaml")
def test_the_charts_schema_takes_the_values_shown(blocks):
    def merged(usual, given):
        if not isinstance(usual, dict):
            return given
        return usual | {key: merged(usual.get(key), value) for key, value in given.items()}

    usual, schema = (ROOT / "deploy/helm/tensorgate" / name for name in ("values.yaml", "values.schema.json"))
    values = merged(yaml.safe_load(usual.read_text()), yaml.safe_load(blocks[0].text))
    jsonschema.validate(values, json.loads(schema.read_text()))


@pytest.mark.parametrize("page", MANUAL, ids=str)
def test_every_flag_exists_and_belongs_to_the_command_that_it_stands_with(page, flags):
    lines = [" ".join(words(line)) for block in page.blocks.values() for line, _ in block.commands()]
    for text in page.spans + lines:
        if command := re.match(r"tensorgate (\w+)", text):
            assert flags_in(text) <= flags[command[1]], text
        elif text.partition(" ")[0] not in OTHER_PROGRAMS:
            assert flags_in(text) <= set().union(*flags.values()), text


def test_every_flag_and_model_key_is_in_the_manual(flags):
    """Not those of `ovms`, which takes all of the original's."""
    named = {word.strip("-").replace("-", "_") for word in re.findall(r"[\w-]+", WHOLE_TEXT)}
    ours = {flag[2:].replace("-", "_") for command in COMMANDS.keys() - {"ovms"} for flag in flags[command]}
    assert (ours | {field.name for field in fields(ModelEntry)}) - named <= {"help"}


@pytest.mark.system
@runs("docs/scaling.md sh")
def test_the_manual_names_every_metric_and_no_other(blocks, terminal):
    """The workers' own are read from the page's server, and the others from the code that spells them."""
    terminal.type(*blocks, replacing={"--workers 4": "--workers 2"})
    kinds = dict(re.findall(r"(?m)^# TYPE (\S+) (\w+)", terminal.server.http.get("/metrics").text))
    stats = Stats("m", 1, "ModelSpec")
    stats.gauges = dict.fromkeys(["generation_running", "replicas"], 0)
    stats.counts[lifecycle.LOADS, None] = 1
    for family in (*prometheus.own_families([stats]), *prometheus.level_families(lifecycle.Levels(0, 0, 0))):
        kinds[family.name + "_total" * (family.type == "counter")] = family.type
    real = {name for name in kinds if name.startswith("tensorgate_")} | set(ALL_METRICS)
    real |= {family.name for family in tfserving.families([])}

    named = set(re.findall(r"(?<![\w/.-])(?:tensorgate|ovms)_\w*[a-z]\b", WHOLE_TEXT))
    named = {name.removesuffix("_bucket") for name in named}
    for page, prefix in (("rollouts", "tensorgate_rollout_"), ("tensorflow-serving", ":tensorflow:")):
        table = PAGES[f"docs/{page}.md"].text.partition("## Metrics")[2].partition("---|\n")[2]
        for cell in re.findall(r"(?m)^\| (`.*?) \|", table):
            named |= {prefix + name for name in re.findall(r"`(.+?)`", cell)}
    assert named == real


def test_every_extra_and_make_target_exists():
    extras = {
        name
        for names in re.findall(r"(?:tensorgate|'\.)\[([\w,]+)\]", WHOLE_TEXT)
        for name in names.split(",")
    }
    offered = PROJECT["project"]["optional-dependencies"].keys() - {"dev"}
    assert extras <= offered <= set(PAGES["README.md"].spans)
    texts = COMMAND_LINES + [span for page in MANUAL for span in page.spans]
    targets = {text.split()[1] for text in texts if text.startswith("make ")}
    assert targets == set(re.search(r"\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split())


@pytest.mark.parametrize("page", ALL_PAGES, ids=str)
def test_every_relative_link_resolves(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.file.parent / unquote(link.path)).resolve() if link.path else page.file.resolve()
            assert target.exists(), link.geturl()
            name = target.relative_to(ROOT.resolve()).as_posix()
            assert not link.fragment or link.fragment in PAGES[name].anchors, link.geturl()


def test_the_readme_lists_every_page():
    table = PAGES["README.md"].text.partition("## Documentation")[2]
    assert [name for name in PAGES if name.startswith("docs/") and f"]({name})" not in table] == []


def test_the_architecture_has_the_enforced_layers_and_real_paths():
    page = PAGES["docs/architecture.md"]
    rows = re.findall(r"(?m)^\| (`.*?) \|", page.text.partition("## Layers")[2].partition("## Adding")[0])
    contract = PROJECT["tool"]["importlinter"]["contracts"][0]
    level = {name: number for number, names in enumerate(contract["layers"]) for name in names.split(" | ")}
    listed = re.findall(r"`(\w+)`", " ".join(rows))
    assert sorted(listed) == sorted(level)
    assert listed == sorted(listed, key=level.get)
    paths = [
        span for span in page.spans if re.fullmatch(r"[\w/]+(\.py|/)", span) and span != "src/tensorgate/"
    ]
    assert paths
    assert [path for path in paths if not (SOURCE / path).exists()] == []
