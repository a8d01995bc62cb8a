"""Training settings. A setting that is None takes its default, or in a swap the collection's current value."""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from pydantic import Field

from milvus_phh import hashers
from milvus_phh.encoding.encoder_file import Header
from milvus_phh.errors import validate_values
from milvus_phh.features.vision import resolve_model_name
from milvus_phh.migrations.encoder_files import infer_default_bits

ImageSize = Annotated[int, Field(ge=28, le=1024)]
MaxTags = Annotated[int, Field(ge=1, le=10_000)]


@dataclass(frozen=True)
class TrainingConfig:
    hasher: str | None = None
    visual: str | None = None
    image_size: ImageSize | None = None
    max_tags: MaxTags | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The hasher's settings: `bits`, `seed` and its options."""

    @classmethod
    def from_settings(cls, **options: Any) -> TrainingConfig:
        """Validate flat keyword `options`. Those that aren't fields go into `settings`; None values are ignored."""
        settings = {name: value for name, value in options.items() if value is not None}
        field_values = {
            config_field.name: settings.pop(config_field.name)
            for config_field in fields(cls)
            if config_field.name in settings
        }
        normalizers = {"hasher": str.lower, "visual": resolve_model_name}
        field_values |= {
            name: normalize(str(field_values[name])) for name, normalize in normalizers.items() if name in field_values
        }
        return validate_values(cls, field_values | {"settings": settings})

    @classmethod
    def from_header(cls, header: Header) -> TrainingConfig:
        """Return the settings with which the encoder of `header` was trained."""
        extractor = (header.visual and header.visual.extractor) or {}
        visual = extractor.get("name", header.visual.view) if header.visual else "none"
        image_size = None if extractor.get("thinned") and extractor.get("own_processor") else extractor.get("side")
        return cls(header.hasher, visual, image_size, header.max_tags, header.settings)

    @classmethod
    def from_explicit_settings(cls, header: Header) -> TrainingConfig:
        """Return `from_header(header)`, without `bits` if it was a default, so that the current default applies."""
        training_config, is_default = cls.from_header(header), header.has_default_bits
        if is_default or (is_default is None and infer_default_bits(header.settings)):
            return replace(
                training_config,
                settings={name: value for name, value in training_config.settings.items() if name != "bits"},
            )
        return training_config

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that aren't None as flat keywords: the inverse of `from_settings`."""
        field_values = {
            config_field.name: getattr(self, config_field.name)
            for config_field in fields(self)
            if config_field.name != "settings"
        }
        return {name: value for name, value in field_values.items() if value is not None} | self.settings

    def merge_with(self, base: TrainingConfig) -> TrainingConfig:
        """Fill unset values from `base`, except those specific to a hasher or a model that this config replaces."""
        inherited = base.to_dict()
        if self.hasher not in (None, base.hasher or "phh"):
            inherited = {name: inherited[name] for name in inherited.keys() & {"visual", "image_size", "bits", "seed"}}
        if self.visual not in (None, base.visual):
            inherited.pop("image_size", None)
        return TrainingConfig.from_settings(**inherited | self.to_dict())

    def describe_differences(self, header: Header) -> list[str]:
        """Return a description of each setting whose value differs from that in `header`."""
        actual = TrainingConfig.from_header(header).to_dict()
        expected = self.to_dict().items()
        return [
            f"{name} is {actual.get(name, 'unset')}, not {value}"
            for name, value in expected
            if actual.get(name) != value
        ]

    def create_hasher(self, view: str | None = None, default_bits: int | None = None) -> hashers.Hasher:
        """Create the hasher. Without `bits` or `default_bits`, its code length depends on the visual `view`."""
        name = self.hasher or "phh"
        bits = default_bits or hashers.get_hasher_class(name).get_default_bits(view)
        return hashers.create_hasher(name, **{"bits": bits} | self.settings)
