"""A build backend that turns vLLM's sdist into a wheel with no device code: just `vllm/` and metadata.

uv runs it in place of setuptools, so vLLM's own setup.py, which needs torch, never runs.
"""

import re
import zipfile
from email.parser import HeaderParser
from pathlib import Path


def build_wheel(wheel_directory: str, *_: object, **__: object) -> str:
    """Pack the sdist in the current directory, and return the wheel's name."""
    source = HeaderParser().parsestr(Path("PKG-INFO").read_text(encoding="utf-8"))
    # PKG-INFO lists the requirements of the CUDA build.
    common = re.sub(r"(^|\s)#.*", "", Path("requirements/common.txt").read_text(encoding="utf-8"))
    requires = [line.strip() for line in common.splitlines() if line.strip()]
    requires += [text for text in source.get_all("Requires-Dist", []) if "extra ==" in text]
    headers = ["Metadata-Version: 2.1", "Name: vllm", f"Version: {source['Version']}"]
    headers += [f"Requires-Dist: {text}" for text in requires]
    name, info = f"vllm-{source['Version']}-py3-none-any.whl", f"vllm-{source['Version']}.dist-info"
    with zipfile.ZipFile(Path(wheel_directory, name), "w", strict_timestamps=False) as wheel:
        for path in filter(Path.is_file, Path("vllm").rglob("*")):
            wheel.write(path)
        for path in filter(Path.exists, (Path("LICENSE"), Path("vllm.egg-info/entry_points.txt"))):
            wheel.write(path, f"{info}/{path.name}")
        wheel.writestr(f"{info}/METADATA", "\n".join(headers) + "\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        listed = [*wheel.namelist(), f"{info}/RECORD"]
        wheel.writestr(f"{info}/RECORD", "".join(f'"{each}",,\n' for each in listed))
    return name
