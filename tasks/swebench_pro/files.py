"""Reading the files of a task or of the benchmark's clone."""

from pathlib import Path

from agents.errors import UserError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text") from error


def read_folder(folder: Path) -> dict[str, bytes]:
    """Every file below a folder, by relative path."""
    # pip compiles the Python files of the embedded tasks when it installs them.
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.parent.name != "__pycache__"]
    if links := [path for path in paths if not path.resolve().is_relative_to(folder.resolve())]:
        raise UserError(f"{links[0]} links to a file outside its folder, which is not copied into a container")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
