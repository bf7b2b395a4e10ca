"""The real command, with constants that no flag sets."""

from tests.support.server import COMMAND


def command_with(module, **constants):
    """For a `Server`'s `command`. `module` is under `tensorgate`, and only the first process is changed."""
    setting = f"import tensorgate.{module} as module; vars(module).update({constants!r})"
    return [COMMAND[0], "-c", f"{setting}; import runpy; runpy.run_module('tensorgate', run_name='__main__')"]
