"""Writes a file so that a failure leaves the old one whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

AnyPath = str | os.PathLike[str]
# The bits of a file's mode that let its owner, its group or others write it.
_WRITE = 0o222


def check_writable(path: AnyPath) -> Path:
    """The file that `path` names, past any link."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if target.is_file():
        # Replacing a file takes only the right to write its folder, so its own mode is checked.
        if not (target.stat().st_mode & _WRITE and os.access(target, os.W_OK)):
            raise PermissionError(f"Cannot write {path}: it is read-only. Choose another name.")
    elif target.exists():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device, and not a file.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    return target


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """A path to write to, which replaces `path` only once it is whole."""
    target = check_writable(path)
    # Libraries choose a format by the suffix.
    draft = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix.lower()}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        reason = error.strerror or str(error).replace(str(draft), str(path))
        raise type(error)(f"Cannot write {path}: {reason}.") from error
    finally:
        draft.unlink(missing_ok=True)
