"""Unpacks a model's zip file, within limits."""

import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from voxboost.core.messages import cause

_MOST_BYTES, _MOST_FILES = 32 * 10**9, 100_000
_MOST_GROWTH, _ALWAYS_ALLOWED = 100, 10**8  # weights barely compress


def is_archive(path: Path) -> bool:
    """PyTorch's own files are zip files too."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            own = {"data.pkl", "archive_format", "serialized_exported_program.json"}
            return own.isdisjoint(PurePosixPath(name).name for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


class Archive:
    """All but nnU-Net's checkpoints are unpacked at once. Those are large, and most belong to other configurations."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.folder = path, folder
        with zipfile.ZipFile(path) as archive:
            _check(path, archive.infolist())
        folder.mkdir()
        self._unpack(lambda target: not _is_checkpoint(target))

    def renamed(self, message: str) -> str:
        """The user does not know the temporary folder."""
        return message.replace(str(self.folder), str(self.path))

    def unpack_checkpoints(self, below: Path) -> None:
        self._unpack(lambda target: _is_checkpoint(target) and target.is_relative_to(below) and not target.exists())

    def _unpack(self, is_wanted: Callable[[Path], bool]) -> None:
        with zipfile.ZipFile(self.path) as archive:
            members = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
            members = [each for each in members if is_wanted(self.folder / each.filename)]
            needed = sum(each.file_size for each in members)
            if needed > shutil.disk_usage(self.folder).free:
                raise ValueError(f"{self.path} needs {needed / 1e9:.1f} GB in {self.folder.parents[1]}: set TMPDIR")
            try:
                archive.extractall(self.folder, members)  # which stops at each member's stated size
            except Exception as error:  # each method of compression has its own
                raise ValueError(f"cannot unpack {self.path}: {cause(error)}") from None


def _is_checkpoint(path: Path) -> bool:
    return path.suffix == ".pth" and path.parent.name.startswith("fold_")


def _check(path: Path, members: list[zipfile.ZipInfo]) -> None:
    for member in members:
        name = PureWindowsPath(member.filename)  # which knows both separators
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{path} is refused: {member.filename} would be unpacked outside its folder")
    limit = min(_MOST_BYTES, max(_MOST_GROWTH * path.stat().st_size, _ALWAYS_ALLOWED))
    if (size := sum(member.file_size for member in members)) > limit:
        raise ValueError(f"{path} is refused: it unpacks to {size:,} bytes, over the limit of {limit:,}")
    if len(members) > _MOST_FILES:
        raise ValueError(f"{path} is refused: it holds {len(members):,} files, over the limit of {_MOST_FILES:,}")
