"""For setuptools: an install, editable or not, answers to the old names from Python's start."""

from pathlib import Path

from setuptools.command.build_py import build_py

# A copy, because importing lmsprint that early would hide the one in a folder of `lmsprint init`.
COPY = "lmsprint-old-names"


class BuildWithOldNames(build_py):
    def run(self) -> None:
        super().run()
        wheel = self.get_finalized_command("install").install_lib
        top = Path(wheel if self.editable_mode else self.build_lib)
        self.copy_file("lmsprint/old_names.py", str(top / f"{COPY}.py"))
        (top / f"{COPY}.pth").write_text(f"import sys; __import__({COPY!r}).install()\n")
