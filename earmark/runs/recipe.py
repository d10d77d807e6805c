"""The recipe schema: every setting that determines a trained model, apart from the data and the seed."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, PositiveInt, model_validator

from earmark.data.soundscape import SoundscapeSettings
from earmark.models.config import (
    AUDIOSET_BACKBONES,
    AUDIOSET_MAX_HZ,
    FeatureSettings,
    PretrainedSettings,
    StoredSchema,
    TfnetSettings,
    TfsannSettings,
    UserNetworkSettings,
)
from earmark.utils.documents import Schema

Fraction = Annotated[float, Field(gt=0, lt=1)]
Epochs = Annotated[float | None, Field(gt=0, le=100_000)]
Steps = Annotated[int | None, Field(ge=1, le=10_000_000)]
Head = Literal["clip", "frame"]
Role = Literal["network", "loss"]

ROLES: tuple[Role, ...] = ("network", "loss")
KEYWORD_VALUES = {"true": True, "false": False, "null": None}


class AugmentSettings(StoredSchema):
    shift: bool = False
    crop: float = Field(default=1, ge=0.1, le=1)
    tempo: float = Field(default=0, ge=0, le=0.7)
    pitch_bands: float = Field(default=0, ge=0, le=32)
    time_warp: int = Field(default=0, ge=0)
    gain_db: float = Field(default=0, ge=0, le=40)
    tilt_db: float = Field(default=0, ge=0, le=40)
    mix: float = Field(default=0, ge=0, le=1)
    mixup: float = Field(default=0, ge=0, le=10)
    mixup_gap: bool | tuple[Fraction, Fraction] = False
    masks: int = Field(default=0, ge=0, le=16)
    mask_frames: int = Field(default=0, ge=0)
    mask_bands: int = Field(default=0, ge=0)
    ripple_db: float = Field(default=0, ge=0, le=40)
    mask_fill: Literal["mean", "lowest"] = "mean"
    in_turn: bool = False

    @model_validator(mode="after")
    def _validate_mixup_gap(self) -> Self:
        if isinstance(self.mixup_gap, tuple) and self.mixup_gap[0] >= self.mixup_gap[1]:
            raise ValueError("mixup_gap must give its lower bound first, as in [0.35, 0.65]")
        return self

    @property
    def needs_decibels(self) -> bool:
        return bool(self.gain_db or self.tilt_db or self.ripple_db or self.mix)

    def list_methods(self) -> list[str]:
        """Return the enabled augmentations, named as in a submission's metadata."""
        methods = {
            "time shifting": self.shift,
            "random cropping": self.crop < 1,
            "time stretching": self.tempo,
            "pitch shifting": self.pitch_bands,
            "random gain": self.gain_db,
            "spectral tilt": self.tilt_db,
            "random equalisation": self.ripple_db,
            "mixing in the power domain": self.mix,
            "mixup": self.mixup,
            "SpecAugment": self.masks or self.time_warp,
        }
        return [name for name, is_used in methods.items() if is_used]


class TrainingLength(Schema):
    """The recipe keys that determine the number of optimiser steps."""

    epochs: Epochs = None
    steps: Steps = None
    min_steps: PositiveInt = 1
    batch: PositiveInt = 1

    def count_steps(self, clip_count: int) -> int:
        return self.steps or max(self.min_steps, math.ceil((self.epochs or 0) * clip_count / self.batch))


class CodeOrigin(Schema):
    """The identity of a user-defined class or function that a run was trained with."""

    name: str
    file: str = Field(pattern=r"^[^/\\]*[^/\\.]$")  # no directory, as the run's copy is written to this name
    hash: str


def _infer_types(value: JsonValue) -> JsonValue:
    """Return `value` with sorted keys, and with strings parsed as numbers, booleans or null where possible.

    The arguments of user-defined code have no schema that would give their types.
    """
    if isinstance(value, list):
        return [_infer_types(item) for item in value]
    if isinstance(value, dict):
        return {key: _infer_types(value[key]) for key in sorted(value)}
    if not isinstance(value, str) or "_" in value:
        return value
    if value == "None":
        return None
    for number_type in (int, float):
        with suppress(ValueError):
            if math.isfinite(parsed := number_type(value)):
                return parsed
    return KEYWORD_VALUES.get(value.lower(), value)


UserArguments = Annotated[dict[str, JsonValue], AfterValidator(_infer_types)]


def supports_frame_head(values: dict[str, Any]) -> bool:
    """Return whether a recipe's values give frame targets and frozen features, and no user-defined network."""
    is_frozen = getattr(values.get("model"), "frozen", False)
    return bool(values.get("scenes") and is_frozen and "network" not in values.get("code", {}))


def _get_stored_head(values: dict[str, Any]) -> Head:
    """Return the default head, for a run.yaml that has no `head` key."""
    return "frame" if supports_frame_head(values) and values.get("augment") == AugmentSettings() else "clip"


class Recipe(StoredSchema):
    name: str
    features: FeatureSettings
    model: TfsannSettings | TfnetSettings | PretrainedSettings | UserNetworkSettings = Field(discriminator="kind")
    code: dict[Role, CodeOrigin] = {}
    network: UserArguments = {}
    loss: UserArguments = {}
    augment: AugmentSettings = AugmentSettings()
    scenes: SoundscapeSettings | None = None
    head: Head = Field(default_factory=_get_stored_head)
    levels: Literal["both", "fine", "coarse"] = "both"
    targets: Literal["mean", "verified", "shared"] = "verified"
    epochs: Epochs = None
    steps: Steps = None
    min_steps: PositiveInt = 1
    batch: int = Field(ge=2, le=4096)
    micro_batch: int | None = Field(default=None, ge=1)
    optimizer: Literal["adam", "amsgrad", "adamw", "muon"] = "adamw"
    learning_rate: float = Field(gt=0, le=1)
    weight_decay: float = Field(default=0, ge=0, le=10)
    schedule: Literal["one-cycle", "staircase"] = "one-cycle"
    decay_factor: float = Field(default=1, gt=0, le=1)
    decay_every: PositiveInt = 1
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    odds: float = Field(default=1, ge=0.1, le=10)
    fine_odds: float | None = Field(default=None, ge=0.1, le=10)
    cpu_bfloat16: bool = False
    gpu_float32: bool = False
    compile: bool = False
    partner: Recipe | None = None

    @property
    def title(self) -> str:
        """The recipe's name, followed by the names of its user-defined network and loss."""
        code_names = " and ".join(origin.name for origin in self.code.values())
        return f"{self.name} with {code_names}" if code_names else self.name

    @property
    def members(self) -> list[Recipe]:
        """The ensemble that this recipe expands to: itself and any partner, each as a recipe of one model."""
        return [self.model_copy(update={"partner": None}), self.partner] if self.partner else [self]

    @property
    def pretrained(self) -> PretrainedSettings | None:
        """The model's settings, if it has a pretrained backbone."""
        return self.model if isinstance(self.model, PretrainedSettings) else None

    @property
    def is_frozen(self) -> bool:
        return bool(self.pretrained and self.pretrained.frozen)

    @property
    def backbone_names(self) -> list[str]:
        return [backbone.name for backbone in self.pretrained.trunks] if self.pretrained else []

    @property
    def has_only_audioset_backbones(self) -> bool:
        return bool(self.backbone_names) and all(name in AUDIOSET_BACKBONES for name in self.backbone_names)

    def list_augmentations(self) -> list[str]:
        """Return the enabled augmentations, including a backbone's variants, named as in a submission's metadata."""
        methods = self.augment.list_methods()
        if self.pretrained:
            views = self.pretrained.views if any(name in AUDIOSET_BACKBONES for name in self.backbone_names) else []
            backbone_methods = {
                "speed perturbation": self.pretrained.speeds != [1],
                "time stretching": any(view.tempo != 1 for view in views),
                "pitch shifting": any(view.pitch_bands for view in views),
                "gain": any(view.gain_db for view in views),
            }
            methods += [name for name, is_used in backbone_methods.items() if is_used]
        return methods

    def count_steps(self, clip_count: int) -> int:
        return TrainingLength(**self.model_dump(include=set(TrainingLength.model_fields))).count_steps(clip_count)

    @model_validator(mode="after")
    def _validate_user_code(self) -> Self:
        required_roles = {"network": self.network or isinstance(self.model, UserNetworkSettings), "loss": self.loss}
        for role, is_required in required_roles.items():
            if is_required and role not in self.code:
                raise ValueError(f"it has settings for a user-defined {role}, so give --{role} FILE:NAME")
        if "network" in self.code and not (self.is_frozen or isinstance(self.model, UserNetworkSettings)):
            raise ValueError("--network replaces the model, or the head on a frozen backbone")
        if "loss" in self.code and self.label_smoothing:
            raise ValueError("label_smoothing is part of the built-in loss, so with --loss it must be 0")
        return self

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        augment, frame_count, n_mels = self.augment, self.features.frame_count, self.features.bands
        if self.pretrained and self.is_frozen:
            frame_count = self.pretrained.count_frames(self.features)
        if self.head == "frame" and not supports_frame_head(dict(self)):
            raise ValueError("head: frame needs scenes and a frozen pretrained backbone, without --network")
        if self.partner and (self.partner.partner or self.partner.levels != self.levels):
            raise ValueError("a partner must have the same levels, and no partner of its own")
        if self.has_only_audioset_backbones and self.features.high_hz > AUDIOSET_MAX_HZ:
            raise ValueError(
                f"an AudioSet backbone covers up to {AUDIOSET_MAX_HZ} Hz; for a higher high_hz, use --recipe fast"
            )
        if not (self.steps or self.epochs):
            raise ValueError("give steps or epochs")
        if augment.mask_frames >= frame_count * augment.crop or augment.mask_bands >= n_mels:
            raise ValueError("augment.mask_frames and mask_bands must leave some of the clip")
        if augment.time_warp and 2 * augment.time_warp >= frame_count * augment.crop - 2:
            raise ValueError("augment.time_warp must be under half the frames")
        decibel_keys = "gain_db, tilt_db, ripple_db and mix"
        if self.is_frozen and (augment.pitch_bands or augment.needs_decibels):
            raise ValueError(f"pitch_bands, {decibel_keys} act on spectrograms, so need model.frozen: false")
        if self.features.scale == "unit" and augment.needs_decibels:
            raise ValueError(f"{decibel_keys} act on decibels, so need features.scale: db")
        if self.features.scale == "unit" and not isinstance(self.model, TfnetSettings | UserNetworkSettings):
            raise ValueError("only a tfnet or a user-defined network takes features.scale: unit; the others need db")
        if isinstance(self.model, TfnetSettings) and not self.model.lean:
            if augment.crop < 1 and self.model.form == "text":
                raise ValueError("model.form: text has fixed-length attention, so augment.crop needs model.lean")
            if min(frame_count * augment.crop, n_mels) < 2 ** len(self.model.widths):
                raise ValueError("there are too few frames or bands to halve in every block")
        return self
