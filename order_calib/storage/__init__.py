"""Keeps a calibrator, in a file or a pickle. docs/storage.md describes the format."""

from order_calib.storage import pickles
from order_calib.storage.file import is_calibrator, load, save
from order_calib.storage.older import pickles as older_pickles

pickles.register()
older_pickles.register()

__all__ = ["is_calibrator", "load", "save"]
