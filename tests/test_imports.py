"""The layers are import-linter's to check. This holds single modules to the same rule."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too. The top package only gives its version."""
    graph = grimp.build_graph("tensorgate", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {"tensorgate"} for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # its CycleError names the circle
    assert order.index("tensorgate.errors") < order.index("tensorgate.engine")
