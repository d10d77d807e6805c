"""The recipe keys of feature extractors and networks, and the AudioSet backbones that are known by name."""

from difflib import get_close_matches
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from earmark.utils.documents import Schema, normalize_key, read_yaml

EFFICIENTAT_URL = "https://github.com/fschmid56/EfficientAT"
RELEASE_URL = f"{EFFICIENTAT_URL}/releases/download/v0.0.1"
AUDIOSET_URL = "https://research.google.com/audioset/"
AUDIOSET_MAX_HZ = 15_000
EFFICIENTAT_CREDIT = "EfficientAT, by Schmid, Koutini and Widmer (MIT), trained on Google's AudioSet (CC BY 4.0)."

Width = Annotated[int, Field(ge=1, le=4096)]
Speed = Annotated[float, Field(ge=0.5, le=2)]
Stride = Annotated[int, Field(ge=1, le=8)]
BlockKind = Literal["conv", "t", "f", "tf-a", "tf-b"]

# The optional keys of run.yaml in release 0.1.0. No key is ever added to this set.
_ALWAYS_STORED = """
    low_hz symmetric fill strides lean block frozen step_seconds deviations speeds hidden dropout decay
    shift crop tempo pitch_bands time_warp gain_db tilt_db mix mixup mixup_gap masks mask_frames mask_bands
    augment levels targets epochs steps min_steps micro_batch optimizer weight_decay schedule decay_factor decay_every
    label_smoothing odds cpu_bfloat16 compile partner format members stages evaluated_with versions
"""
ALWAYS_STORED_KEYS = frozenset(_ALWAYS_STORED.split())


class StoredSchema(Schema):
    """A section of run.yaml. A run's directory is named by a hash of its dump, so a new key must not change that.

    A key that has its default value is therefore omitted, unless it is in `ALWAYS_STORED_KEYS`.
    """

    @model_serializer(mode="wrap")
    def _omit_defaults(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values, fields = dict(self), type(self).model_fields
        return {
            key: value
            for key, value in serialize(self).items()
            if key in ALWAYS_STORED_KEYS
            or values[key] != fields[key].get_default(call_default_factory=True, validated_data=values)
        }


class AudioSetRelease(NamedTuple):
    filename: str
    width_multiplier: float


AUDIOSET_BACKBONES = {
    "mn04_as": AudioSetRelease("mn04_as_mAP_432.pt", 0.4),
    "mn10_as": AudioSetRelease("mn10_as_mAP_471.pt", 1),
    "mn20_as": AudioSetRelease("mn20_as_mAP_478.pt", 2),
    "mn40_as": AudioSetRelease("mn40_as_mAP_484.pt", 4),
}
# The names that `tag`, `download` and `earmark.load` accept instead of a run or a data set, with their backbones.
PRETRAINED_TAGGERS = {"audioset": "mn04_as"} | {name: name for name in AUDIOSET_BACKBONES}


@cache
def load_audioset_classes() -> list[str]:
    return list(read_yaml(Path(__file__).with_name("audioset_classes.yaml"))["classes"])


class FeatureSettings(StoredSchema):
    rate: int = Field(ge=4000, le=192_000)
    seconds: float = Field(ge=0.25, le=60)
    window: int = Field(ge=64, le=16_384)
    hop: int = Field(ge=16)
    bands: int = Field(ge=8, le=512)
    low_hz: float = Field(default=0, ge=0)
    high_hz: float = Field(gt=0)
    symmetric: bool = False
    fill: Literal["silence", "repeat", "loop"] = "silence"
    scale: Literal["db", "unit"] = "db"

    @property
    def sample_count(self) -> int:
        return round(self.seconds * self.rate)

    @property
    def frame_count(self) -> int:
        return self.sample_count // self.hop

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.low_hz < self.high_hz <= self.rate / 2:
            raise ValueError("high_hz must be above low_hz and at most half the rate")
        if not self.hop < self.window <= self.sample_count:
            raise ValueError("the window must be longer than the hop and no longer than the clip")
        return self


class TfsannSettings(StoredSchema):
    kind: Literal["tfsann"]
    widths: list[Width] = Field(min_length=1, max_length=64)
    strides: list[tuple[Stride, Stride]] = []
    lean: bool = False
    decay: float = Field(gt=0, le=1)
    kernels: list[Annotated[int, Field(ge=1, le=7)]] = Field(default=[])
    extra_planes: bool | None = None

    @property
    def input_channel_count(self) -> int:
        has_extra_channels = self.lean if self.extra_planes is None else self.extra_planes
        return 3 if has_extra_channels else 1

    def list_layers(self) -> list[tuple[int, int, tuple[int, int]]]:
        """Return each layer's channel count, kernel size and stride."""
        kernels, strides = chain(self.kernels, repeat(3)), chain(self.strides, repeat((1, 1)))
        return list(zip(self.widths, kernels, strides, strict=False))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if max(len(self.strides), len(self.kernels)) > len(self.widths):
            raise ValueError("there are more strides or kernels than widths")
        if not all(kernel % 2 for kernel in self.kernels):
            raise ValueError("each kernel must be odd")
        if not self.lean and any(width % 16 for width in self.widths):
            raise ValueError("with group normalisation each width must be a multiple of 16")
        return self


class TfnetSettings(StoredSchema):
    kind: Literal["tfnet"]
    widths: list[Width] = Field(min_length=1, max_length=8)
    block: BlockKind = "tf-b"
    form: Literal["text", "code"] = "text"
    lean: bool = False


class UserNetworkSettings(Schema):
    """A user-defined network, which replaces the recipe's. If it returns frames, they are rank-pooled with `decay`."""

    kind: Literal["own"]
    decay: float | None = Field(default=None, gt=0, le=1)


class BackboneSettings(Schema):
    name: str = Field(min_length=1)
    layers: PositiveInt | None = None


class View(Schema):
    """A fixed transformation of an AudioSet backbone's input spectrogram."""

    tempo: Speed = 1
    pitch_bands: int = Field(default=0, ge=-32, le=32)
    gain_db: float = Field(default=0, ge=-40, le=40)


class PretrainedSettings(StoredSchema):
    kind: Literal["pretrained"]
    trunks: list[BackboneSettings] = Field(min_length=1, max_length=8)
    frozen: bool = True
    step_seconds: float = Field(default=0.5, ge=0.1)
    deviations: bool = False
    speeds: list[Speed] = Field(default=[1.0], min_length=1, max_length=9)
    views: list[View] = Field(default=[View()], min_length=1, max_length=16)
    merge_views: bool = False
    context_seconds: float | None = Field(default=None, ge=0.1, le=60)
    spectrum_bands: int = Field(default=1, ge=1, le=128)
    matches: dict[str, str] | None = None
    hidden: Width = 512
    dropout: float = Field(default=0.0, ge=0, lt=1)
    decay: float = Field(default=0.8, gt=0, le=1)

    @property
    def statistic_count(self) -> int:
        """The number of statistics of each feature in a frame: its mean, and optionally its standard deviation."""
        return 2 if self.deviations else 1

    @property
    def has_audioset_scores(self) -> bool:
        """Whether the cached features end with an AudioSet backbone's last convolution and tag scores."""
        return self.frozen and self.trunks[-1].name in AUDIOSET_BACKBONES and not self.deviations

    @property
    def variant_count(self) -> int:
        """The number of variants of each window in the head's input: one for each speed and unmerged view."""
        return len(self.speeds) * (1 if self.merge_views else len(self.views))

    def count_frames(self, feature_settings: FeatureSettings) -> int:
        """Return the number of frames, of about `step_seconds` each, that the head gets for one window."""
        return max(1, round(feature_settings.seconds / self.step_seconds))

    @model_validator(mode="before")
    @classmethod
    def _expand_backbone_names(cls, values: Any) -> Any:
        """Accept a name instead of an entry of `trunks`, or instead of the whole list."""
        backbones = values.get("trunks") if isinstance(values, dict) else None
        if not isinstance(backbones, str | list):
            return values
        entries = [backbones] if isinstance(backbones, str) else backbones
        return values | {"trunks": [{"name": entry} if isinstance(entry, str) else entry for entry in entries]}

    @field_validator("matches")
    @classmethod
    def _resolve_tags(cls, matches: dict[str, str] | None) -> dict[str, str] | None:
        """Return `matches` with each tag spelt as in AudioSet, and reject an unknown tag."""
        if not matches:
            return None
        tags = {normalize_key(tag): tag for tag in load_audioset_classes()}
        for tag in matches.values():
            if (key := normalize_key(tag)) not in tags:
                suggestions = [name for name in tags if key and key in name] or get_close_matches(key, tags)
                hint = f"; did you mean '{tags[suggestions[0]]}'?" if suggestions else ""
                raise ValueError(f"AudioSet has no tag '{tag}'{hint}")
        return {name: tags[normalize_key(tag)] for name, tag in matches.items()}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.matches and not self.has_audioset_scores:
            raise ValueError("matches needs a frozen AudioSet backbone last, without deviations; or set model.matches=")
        if any(backbone.name in AUDIOSET_BACKBONES and backbone.layers for backbone in self.trunks):
            raise ValueError("an AudioSet backbone cannot be truncated, so omit `layers`")
        if not self.frozen and len(self.trunks) > 1:
            raise ValueError("only one backbone can be fine-tuned; combine several runs with `ensemble`")
        if not self.frozen and self.speeds != [1]:
            raise ValueError("a fine-tuned backbone needs speeds: [1]; use augment.tempo and pitch_bands instead")
        return self
