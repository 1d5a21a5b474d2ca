"""--final_output_dir: a second copy of the export."""

import filecmp
import tempfile
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.hf import exports
from lmsprint.hf.configs import VERSION_KEY
from lmsprint.old_runs import kept_run
from lmsprint.training.folder import same_model


class FinalCopy:
    """Made before training, when it refuses a folder that the copy could not or must not write."""

    def __init__(self, flags: Any):
        self.path = final = Path(flags.final_output_dir).expanduser()
        own = flags.output_path
        if flags.base_model and same_model(final, flags.base_model):
            raise InputError(f"--final_output_dir {final} holds the --base_model; choose another")
        finished = own and kept_run(own / "run.json", vars(flags)).get("finished")
        if finished and self._holds(exports.files_in(own / "model")):
            return  # nothing will be written, so the folder may be read-only
        try:
            final.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=final).close()
        except OSError as error:
            raise InputError(
                f"cannot write --final_output_dir {final} ({error.strerror}); choose another"
            ) from None
        config = final / "config.json"
        is_export = config.is_file() and VERSION_KEY.encode() in config.read_bytes()
        for file in [] if is_export and flags.overwrite_output_dir else exports.files_in(final):
            if not (own and self._holds([own / "model" / file.name])):
                raise InputError(
                    f"the export would replace {file}; choose another --final_output_dir. "
                    "--overwrite_output_dir replaces only an earlier export"
                )

    def _holds(self, files: list[Path]) -> bool:
        names = [file.name for file in files]
        same = files and filecmp.cmpfiles(files[0].parent, self.path, names, shallow=False)[0]
        return bool(names) and same == names

    def send(self, files: list[Path]) -> None:
        if not self._holds(files):
            exports.copy(files[0].parent, self.path)
            say(f"copied the export to {self.path}")
