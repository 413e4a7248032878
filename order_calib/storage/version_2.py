"""Brings what format version 2 stored up to today's format."""

from typing import Any

ADDED_TO_CALIBRATOR: dict[str, Any] = {"proportions": None, "lookalike_share": None}


def migrate(architecture: dict[str, Any]) -> dict[str, Any]:
    return architecture | (ADDED_TO_CALIBRATOR if architecture["module"] == "Calibrator" else {})
