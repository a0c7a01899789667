"""Find inputs, labels and sample weights among named arrays by their usual spellings."""

import re
from collections.abc import Iterable, Sequence

INPUTS = (
    *("images", "image", "imgs", "img", "inputs", "input", "features", "data", "xs"),
    *("tokens", "ids", "input_ids", "sequences", "text", "texts"),
)
LABELS = ("labels", "label", "targets", "target", "ys", "y_true", "class")
FEATURE_NAMES = ("feature_names", "series_names", "channel_names", "columns", "names")
WEIGHTS = ("sample_weight", "sample_weights")
# In order of preference; the names in a group mean the same.
SPLITS = (
    ("test", "testing"),
    ("val", "valid", "validation", "dev", "eval"),
    ("train", "training"),
)
SPLIT_NAMES = tuple(name for group in SPLITS for name in group)


def preferred(about_training: bool) -> list[str]:
    """The splits to look for, where none is named."""
    names = [group[0] for group in SPLITS]
    return names[::-1] if about_training else names


def plain(key: str) -> str:
    """A key without letter case or separators: X_test, xTest and x/test are alike."""
    return re.sub(r"[\s_./-]+", "", key).casefold()


def synonyms(split: str) -> tuple[str, ...]:
    """The split itself, then its other names."""
    group = next((group for group in SPLITS if plain(split) in group), ())
    return (split, *(name for name in group if name != plain(split)))


def spelled(keys: Iterable[str], names: Sequence[str], split: str = "") -> list[str]:
    """The keys that spell one of the names, with the split before or after it."""
    keys = list(keys)
    if not split and len(names) == 1 and names[0] in keys:
        return [names[0]]
    for word in synonyms(split):
        forms = {plain(form) for name in names for form in (name + word, word + name)}
        if found := [key for key in keys if plain(key) in forms]:
            return found
    return []


def has_role(key: str, names: Sequence[str]) -> bool:
    """Whether the key spells one of the names, in any split."""
    return any(spelled([key], names, split) for split in ("", *(group[0] for group in SPLITS)))


def qualifier(key: str) -> str:
    """What sets a key apart from its kind: "test" for x_test, "noisy" for x_noisy."""
    words = re.split(r"[\s_./-]+", key.casefold())
    kinds = ("x", "y", *INPUTS, *LABELS)
    for split in SPLIT_NAMES:
        if split in words or any(plain(key) in (k + split, split + k) for k in kinds):
            return split
    rest = [word for word in words if word not in kinds]
    return "".join(rest) if len(rest) < len(words) else ""
