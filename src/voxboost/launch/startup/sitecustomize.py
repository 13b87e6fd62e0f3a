"""`voxboost run` puts this folder first on PYTHONPATH, so every Python that it starts runs this file.

That Python may be old, or lack voxboost, so the file stands alone and keeps to the syntax of Python 3.5.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


class _NoticeAtTorch:
    """Only a Python that imports torch could have gained, so only that one is worth a line."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "torch":
            return
        predicate = "is not installed for " + sys.executable + ", or is too old, so that Python runs stock PyTorch"
        try:  # a fact, as `core/ledger.py` writes them
            with open(os.path.join(os.environ["VOXBOOST_RUN"], "missing.reason"), "xb") as file:
                file.write(("It " + predicate).encode("utf-8", "backslashreplace"))
            sys.stderr.write("voxboost " + predicate + "\n")
        except (OSError, KeyError, AttributeError):  # it has been said, or the run is over
            pass


def _has_voxboost() -> bool:
    """Without importing it, since an old one would import torch."""
    if "voxboost.launch.child" in sys.modules:
        return True
    import importlib.util

    folders = getattr(importlib.util.find_spec("voxboost"), "submodule_search_locations", None) or []
    is_found = any(os.path.isfile(os.path.join(folder, "launch", "child.py")) for folder in folders)
    return is_found and sys.version_info[:2] >= (3, 10)


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)  # the import that is running this file looks for it there


try:
    _run_the_hidden_sitecustomize()  # first, since it may be what puts voxboost on the path
finally:
    if _has_voxboost():
        import voxboost.launch.child  # noqa: F401
    else:
        sys.meta_path.insert(0, _NoticeAtTorch())
