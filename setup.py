"""Puts `compile_once.pth` beside the package, for which `pyproject.toml` has no words. The rest is declared there."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

STARTUP_FILE = Path("src/compile_once.pth")


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(str(STARTUP_FILE), str(Path(folder, STARTUP_FILE.name)))

    def get_source_files(self) -> list[str]:
        return [*super().get_source_files(), str(STARTUP_FILE)]


setup(cmdclass={"build_py": BuildWithStartupFile})
