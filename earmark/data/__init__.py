"""Labelled audio and its readers, splits, soundscapes, the feature cache and the generated sample."""

TRAIN, VALIDATE, TEST = "train", "validate", "test"
SAMPLE, UNKNOWN = "sample", "unknown"  # the `release` of data that is not an official data set
SAMPLE_PREFIX = "sample_"  # of the generated sample's clips
BACKGROUND_NAMES = ("background", "none", "nothing", "negative", "other", "ambient", "ambience", "silence")
NO_CALL = "nocall"  # BirdNET's and BirdCLEF's label for audio without any class
SPLIT_ALIASES = {"evaluation": TEST, "evaluate": TEST, "eval": TEST, "validation": VALIDATE}


def normalize_split(text: str) -> str:
    return SPLIT_ALIASES.get(text.lower(), text.lower())
