"""What the name of a column or a file says about it. docs/command-line.md lists these for users."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

# Each role of a column, the option that gives it, and what that means.
OPTIONS = {
    "scores": ("--score-columns", "the scores, in the order of the classes"),
    "labels": ("--label-column", "the labels; several for multi-label rows"),
    "predictions": ("--prediction-column", "the predictions, if the score is their confidence"),
    "weights": ("--weight-column", "each row's weight"),
    "groups": ("--group-column", "each row's independent example"),
    "ids": ("--id-column", "what joins a file of labels to the scores"),
    "not used": ("--ignore-column", "leave these out"),
    "segments": ("--by", "also score the rows of each value on their own"),
}
# For some roles, the name of the array that holds them in an archive, and in a `Split`.
ARRAYS = {"labels": "labels", "weights": "sample_weight", "groups": "groups", "ids": "ids"}
# The classes of a confidence, which is a score for whether a prediction is right.
WRONG_AND_RIGHT = ("wrong", "right")
MOST_LISTED = 12
NUMBER = re.compile(r"(?i)[-+−]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)")

_SCORE = r"(?:y_)?(?:logits?|scores?|prob(?:s|a|ability|abilities)?|log_?probs?)"
_LOG_PROBABILITY = r"log[_ ]?prob(?:s|ability|abilities)?"
# The mark is the stem, and the class the rest.
_MARKED = (
    rf"(?P<stem>{_SCORE}|p)(?:[_.:\s\[(]+|(?=\d+$))(?P<rest>.+?)[\])]?",
    rf"(?P<rest>.+)[_.\s](?P<stem>{_SCORE})",
)
_LABEL_OF_A_CLASS = r"(?:labels?|target|y|is|true)[_.:\s\[]+(?P<rest>.+?)\]?"
_KINDS = {
    "labels": r"labels?|targets?|y|y_true|class|(ground.)?truth|true.(label|class)",
    "weights": r"sample_weight",
    "groups": r"groups",
    "ids": r"(.*[_ ])?id",
    "row numbers": r"|#|unnamed: 0|index|idx|__index_level_0__",
    "predictions": r"(y_)?pred(s|icted|ictions?)?([_ ]label|[_ ]class)?",
    "confidence": r"conf(idence)?",
    "score": _SCORE,
}
ARCHIVES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")


def file_format(path: Path) -> str:
    """Its suffix. That of a text comes before that of any compression."""
    name = re.sub(r"(csv|tsv|txt|jsonl)\.(gz|bz2|zst)$", r"\1", path.name.lower())
    return ".parquet" if path.is_dir() else Path(name).suffix


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, outer spaces, and form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def kind(name: str, multilabel: bool = False) -> str:
    """What a name can only mean, as a key of _KINDS, or else ""."""
    if multilabel and re.fullmatch(_LABEL_OF_A_CLASS, fold(name)) and not score_stem(name):
        return "labels"
    return next((key for key, usual in _KINDS.items() if re.fullmatch(usual, fold(name))), "")


def score_stem(name: str) -> str:
    """The word that marks a score, if any: "logit" for `logit`, `logit[3]` or `cat_logit`."""
    patterns = (f"(?P<stem>{_SCORE})", rf"(.*[_.\s])?(?P<stem>{_LOG_PROBABILITY})", *_MARKED)
    matches = (re.fullmatch(pattern, fold(name)) for pattern in patterns)
    return next((match["stem"] for match in matches if match), "")


def says_probabilities(name: str) -> bool | None:
    """True for a name of probabilities, False for one of logits, and None if it does not say."""
    stem = score_stem(name)
    if "log" in stem:
        return False
    return True if "prob" in stem or kind(name) == "confidence" else None


def says_log_probabilities(name: str) -> bool:
    return bool(re.search(_LOG_PROBABILITY, score_stem(name)))


def holding(name: str, probabilities: bool) -> str:
    """A name that says what its column holds: `prob_cat` for `logit_cat`, `score_cat` or `cat`."""
    word = "prob" if probabilities else "logit"
    stem = score_stem(name)
    renamed, count = re.subn(rf"(?i)^\s*{stem}(?![a-z])|{stem}\s*$", word, name, count=1)
    return renamed if stem and count else f"{word}_{name.strip()}"


def numbers(names: Sequence[str]) -> list[int] | None:
    """The numbers of names that differ in nothing else, such as `z[10]` and `z[2]`."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})(\D*)", fold(name), re.ASCII) for name in names]
    found = [match for match in parts if match]
    alike = len(found) == len(names) and len({(match[1], match[3]) for match in found}) == 1
    return [int(match[2]) for match in found] if alike else None


def bare(name: str, spell: Callable[[str], str] = fold) -> str:
    """The class that a column stands for: "cat" for `prob_cat`, `cat_logit` or `y_cat`."""
    patterns = (*_MARKED, _LABEL_OF_A_CLASS, r"class[_.:\s]+(?P<rest>.+)")
    matches = (re.fullmatch(pattern, spell(name), re.IGNORECASE) for pattern in patterns)
    return next((match["rest"] for match in matches if match), spell(name))


def find(wanted: Sequence[str], among: Sequence[str]) -> list[int]:
    """Where each name is: as it is spelled, or else by `fold` or `bare`. -1 unless one fits."""
    found = [-1] * len(wanted)
    spellings: list = [(str.strip, str.strip), *itertools.product((fold, bare), repeat=2)]
    for spell_wanted, spell_among in spellings:
        places: dict[str, int] = {}
        for place, name in enumerate(map(spell_among, among)):
            places[name] = -1 if name in places else place
        for i, name in enumerate(wanted):
            if found[i] < 0:
                found[i] = places.get(spell_wanted(name), -1)
    return found


def listed(names: Sequence[str]) -> str:
    """Names for a message, without the middle of a long list."""
    shown = [repr(str(name)[:40]) for name in names]
    if len(shown) > MOST_LISTED:
        shown[MOST_LISTED - 2 : -1] = [f"{len(shown) - MOST_LISTED + 1} more"]
    return ", ".join(shown)
