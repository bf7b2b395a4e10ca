from pathlib import Path

import grpc_tools
import pytest
from grpc_tools import protoc

from tensorgate.core import protos

FOLDER = Path(protos.__file__).parent


@pytest.mark.parametrize("source", sorted(FOLDER.glob("*.proto")), ids=lambda path: path.stem)
def test_the_compiled_schemas_match_their_sources(source, tmp_path):
    includes = [f"-I{FOLDER}", f"-I{Path(grpc_tools.__file__).with_name('_proto')}"]
    fresh = tmp_path / "fresh.binpb"
    assert protoc.main(["protoc", *includes, "--include_imports", f"-o{fresh}", source.name]) == 0
    assert fresh.read_bytes() == source.with_suffix(".binpb").read_bytes(), "run `make protos`"
