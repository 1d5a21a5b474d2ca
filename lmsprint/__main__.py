"""lmsprint SCRIPT [flags]  run train_mlm, train_ul2, train_mup, finetune, predict, prepare or bench
lmsprint init DIR        copy the scripts and the package into DIR, to read and change

Under torchrun: torchrun --nproc_per_node=8 -m lmsprint train_mlm [flags]"""

import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

SCRIPTS = "train_mlm", "train_ul2", "train_mup", "finetune", "predict", "prepare", "bench"
PACKAGE = Path(__file__).resolve().parent


def scripts_folder() -> Path:
    """A wheel puts the scripts in the package, so no `model` or `data` lands in site-packages."""
    return PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent


def init(folder: Path) -> None:
    sources = [*scripts_folder().glob("*.py")]
    copies = {folder / source.name: source for source in sources}
    for source in set(PACKAGE.rglob("*.py")).difference(sources):
        copies[folder / source.relative_to(PACKAGE.parent)] = source
    for copy, source in copies.items():
        if copy.exists() and copy.read_bytes() != source.read_bytes():
            raise FileExistsError(f"{copy} exists and differs; choose another folder")
    for copy in (copy for copy in copies if not copy.exists()):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(copies[copy], copy)
    print(f"copied the scripts to {folder}; try `python train_mlm.py` there", file=sys.stderr)


def main() -> int:
    name, *words = sys.argv[1:] or [""]
    if (script := name.removesuffix(".py")) in SCRIPTS:
        path = scripts_folder() / f"{script}.py"
        os.execv(sys.executable, [sys.executable, "-u", str(path), *words])
    if {"--help", "-h", "--version"} & {name, *words}:
        print(version("lmsprint") if name == "--version" else __doc__)
        return 0
    try:
        if name != "init" or len(words) != 1:
            raise ValueError(f"usage:\n{__doc__}")
        init(Path(words[0]).expanduser())
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
