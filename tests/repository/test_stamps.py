from tensorgate.repository.stores import Disk
from tests.support.models import write


def test_a_lone_model_file_changes_with_its_mapping_but_not_with_its_neighbours(tmp_path):
    file = str(write(tmp_path / "m.onnx", "model"))
    before = Disk().stamp(file)
    write(tmp_path / "other.onnx", "model")
    assert Disk().stamp(file) == before
    write(tmp_path / "mapping_config.json", "{}")
    assert Disk().stamp(file) != before
