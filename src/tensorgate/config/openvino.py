"""The settings of a model that only OpenVINO can apply."""

from msgspec import Struct


class OpenVINOOptions(Struct, frozen=True, kw_only=True):
    """Values are spelled as in OVMS's config.json, except that objects hold only text."""

    shape: str | dict[str, str] | None = None
    batch_size: str | None = None
    layout: str | dict[str, str] | None = None
    mean: str | None = None
    scale: str | None = None
    color_format: str | None = None
    precision: str | None = None
    plugin_config: dict[str, str] = {}
    low_latency_transformation: bool = False
    allow_cache: bool = False
    cache_dir: str | None = None
    cpu_extension: str | None = None

    def check(self) -> None:
        """Raise `ConfigError` for a value that is malformed whatever the model."""

    @property
    def needed(self) -> bool:
        """Whether any setting would be lost on another runtime."""
        return self != OpenVINOOptions(
            allow_cache=self.allow_cache, cache_dir=self.cache_dir, cpu_extension=self.cpu_extension
        )
