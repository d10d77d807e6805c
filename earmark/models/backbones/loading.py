"""Fetching a recipe's pretrained backbones, and loading a run's copy of them.

A run stores each backbone's weights and `BackboneConfig`, so it predicts offline, and nothing in it can name code to
download or execute. The hub's libraries are optional and slow to import, so they are imported only for hub backbones.
"""

import json
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from earmark.models.backbones.audioset import AudioSetBackbone
from earmark.models.backbones.base import Backbone
from earmark.models.config import AUDIOSET_BACKBONES, BackboneSettings, FeatureSettings, PretrainedSettings
from earmark.utils.errors import EarmarkError, MissingExtraError, format_names
from earmark.utils.files import hash_values
from earmark.utils.tensors import load_tensors, load_weights, strip_key_prefix

AUDIOSET_FAMILY = "efficientat"


def _fetch_backbone(
    settings: BackboneSettings, feature_settings: FeatureSettings, context_seconds: float | None
) -> tuple[str, Backbone]:
    """Return the family name and the pretrained backbone that `settings` names."""
    name = settings.name
    if name in AUDIOSET_BACKBONES:
        return AUDIOSET_FAMILY, AudioSetBackbone.from_pretrained(name, feature_settings, context_seconds)
    if re.fullmatch(r"(?i)audioset|mn\d+\w*", name) and not Path(name).is_dir():
        raise EarmarkError(f"Unknown backbone {name}. The AudioSet backbones are {format_names(AUDIOSET_BACKBONES)}.")
    from earmark.models.backbones.hub import fetch_hub_backbone

    return fetch_hub_backbone(settings, feature_settings)


def _get_backbone_class(family: str) -> type[Backbone]:
    if family == AUDIOSET_FAMILY:
        return AudioSetBackbone
    from earmark.models.backbones.hub import HUB_FAMILIES

    return HUB_FAMILIES[family]


def fetch_backbones(
    model_settings: PretrainedSettings, feature_settings: FeatureSettings
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of a run's trunks.safetensors."""
    context_seconds = model_settings.context_seconds
    fetched = [_fetch_backbone(settings, feature_settings, context_seconds) for settings in model_settings.trunks]
    tensors = nn.ModuleList(backbone for _, backbone in fetched).state_dict()
    configs = [{"family": family, **backbone.config} for family, backbone in fetched]
    weights_key = hash_values(configs, *(hash_values(tensor.numpy().tobytes()) for tensor in tensors.values()))
    return tensors, {"trunks": json.dumps({"key": weights_key, "shapes": configs})}


def load_backbones(path: Path, feature_settings: FeatureSettings) -> tuple[list[Backbone], str]:
    """Return the backbones in a run's trunks.safetensors, and the hash of their configurations and weights."""
    tensors, metadata = load_tensors(path)
    try:
        stored = json.loads(metadata["trunks"])
        with torch.random.fork_rng([]):
            backbones = [_get_backbone_class(config["family"])(config, feature_settings) for config in stored["shapes"]]
    except MissingExtraError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise EarmarkError(f"{path} has invalid metadata ({error}). Restore the run as it was saved.") from None
    for index, backbone in enumerate(backbones):
        load_weights(backbone, strip_key_prefix(f"{index}.", tensors), path)
    return backbones, str(stored["key"])
