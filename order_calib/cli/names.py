"""What a column's name says about it. docs/command-line.md lists these names for users."""

import re
import unicodedata
from collections.abc import Sequence

LABELS = (
    *("label", "labels", "target", "targets", "y", "y_true", "class"),
    *("truth", "ground_truth", "true_label", "true_class"),
)
WEIGHTS = ("sample_weight", "weight")
GROUPS = ("group", "groups")
# What a data frame calls the numbers of its rows.
COUNTERS = ("", "#", "unnamed: 0", "index", "idx")
IDS = ("id", *COUNTERS)
ROLES = {*LABELS, *WEIGHTS, *GROUPS, *IDS} - {"", "#"}
MOST_LISTED = 8

_SCORE = r"(?:y_)?(?:logits?|scores?|prob(?:s|a|ability|abilities)?|log_?probs?)"
_PATTERNS = (
    r"(?P<stem>\D*?)(?P<rest>\d{1,9})[\])]?",
    rf"(?P<stem>{_SCORE}|p)[_.:\s\[(]+(?P<rest>.+?)[\])]?",
    rf"(?P<rest>.+)[_.\s](?P<stem>{_SCORE})",
)


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, outer spaces, and form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_id(name: str) -> bool:
    return fold(name) in IDS or fold(name).endswith(("_id", " id"))


def is_one_score(name: str) -> bool:
    return re.fullmatch(_SCORE, fold(name)) is not None


def score_stem(name: str) -> str | None:
    """The word that marks a score: "logit" for `logit_3`, `logits[3]` or `cat_logit`."""
    for pattern in _PATTERNS:
        if match := re.fullmatch(pattern, fold(name)):
            stem = match["stem"].strip("_.:[( ")
            if re.fullmatch(_SCORE + "|p", stem):
                return stem
    return None


def holding(columns: Sequence[str], probabilities: bool) -> list[str]:
    """Score columns' names, once they hold probabilities or logits: `prob_cat` is no logit."""
    stem, *others = {fold(name) if is_one_score(name) else score_stem(name) for name in columns}
    if others or not stem or "score" in stem or ("log" in stem) != probabilities:
        return list(columns)
    word, right = re.escape(stem), "prob" if probabilities else "logit"
    return [
        re.sub(rf"(?i)^\s*{word}(?![a-z])|{word}\s*$", right, name, count=1) for name in columns
    ]


def numbers(names: Sequence[str]) -> list[int] | None:
    """The numbers of names that differ in nothing else, such as `z[10]` and `z[2]`."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})(\D*)", fold(name), re.ASCII) for name in names]
    found = [match for match in parts if match]
    if len(found) < len(names) or len({(match[1], match[3]) for match in found}) != 1:
        return None
    return [int(match[2]) for match in found]


def bare(name: str) -> str:
    """The class that a column stands for: "cat" for `prob_cat`, `cat_logit` or `y_cat`."""
    for pattern in (*_PATTERNS[1:], r"(?:labels?|target|y|class|is|true)[_.:\s]+(?P<rest>.+)"):
        if match := re.fullmatch(pattern, fold(name)):
            return match["rest"]
    return fold(name)


def find(wanted: Sequence[str], among: Sequence[str]) -> list[int | None]:
    """Where each name is: as it is spelled, or else by `fold` or `bare`, if one name fits."""
    found: list[int | None] = [None] * len(wanted)
    for spell in (str.strip, fold, bare):
        places: dict[str, int | None] = {}
        for place, name in enumerate(map(spell, among)):
            places[name] = None if name in places else place
        found = [
            places.get(spell(name)) if place is None else place
            for name, place in zip(wanted, found, strict=True)
        ]
    return found


def listed(names: Sequence[str], most: int = MOST_LISTED) -> str:
    """Names for a message, without the middle of a long list."""
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown if len(shown) <= most else [*shown[: most - 2], "...", shown[-1]])
