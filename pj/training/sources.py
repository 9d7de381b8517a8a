"""The user's own code: the config files, and any imported module that is neither installed nor ours."""

import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from pj.data.images import digest
from pj.runtime import HOME, PACKAGE
from pj.runtime.errors import warn
from pj.runtime.storage import atomic_write

NOT_THE_USERS = (PACKAGE, HOME / "train.py", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)


class Sources:
    """A config's functions are stored only by name, so an edit is noticed by its file."""

    def __init__(self, configs: Sequence[Path]) -> None:
        self.configs = {path.resolve(): path.read_bytes() for path in configs}
        self.seen = {str(path): digest(source) for path, source in self.configs.items()}
        self.digests()

    def digests(self) -> dict[str, str]:
        """By path, as each file was when first seen. A module that a function imports is seen once that has run."""
        for path in _own_modules():
            if path not in self.seen:
                self.seen[path] = digest(Path(path).read_bytes())
        return self.seen

    def copy_configs(self, folder: Path) -> None:
        """Keep every version that the run has been started with."""
        for path, source in self.configs.items():
            folder.mkdir(exist_ok=True)
            with atomic_write(folder / f"{path.stem}-{digest(source)[:8]}.py") as copy:
                copy.write(source.decode(errors="replace"))

    def warn_of_changes(self, saved: dict[str, str], step: int) -> None:
        """Compare with a checkpoint's `digests`. A file that has only moved is not a change."""
        now = {path: digest(Path(path).read_bytes()) for path in saved if Path(path).is_file()} | self.digests()
        names = {Path(path).name for path in saved}
        for path, own in now.items():
            was_used = Path(path).name in names or Path(path) in self.configs
            if saved and was_used and own not in saved.values():
                warn(f"{path} has changed since step {step} was saved. Any function in it applies as it is now")


def _own_modules() -> Iterator[str]:
    others = tuple(str(place) for place in NOT_THE_USERS)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if name != "__main__" and isinstance(file, str) and not file.startswith(others) and Path(file).is_file():
            yield file
