"""A host with NVIDIA GPUs: the driver's files in /proc and sysfs, its libraries, and nvidia-smi."""

import json
import sys
import uuid
from pathlib import Path

from support.small import put

H100 = {"name": "NVIDIA H100 80GB HBM3", "compute_cap": "9.0", "memory.total": 81559}
L4 = {"name": "NVIDIA L4", "compute_cap": "8.9", "memory.total": 23034, "mig.mode.current": "[N/A]"}
V100 = {"name": "Tesla V100-SXM2-32GB", "compute_cap": "7.0", "memory.total": 32768}
_IDLE = {"mig.mode.current": "Disabled", "display_active": "Disabled", "memory.used": 1}

_NVIDIA_SMI = """\
import json, os, sys
state = json.load(open(os.path.join(STATE, "gpus.json")))
if state["error"]:
    print(state["error"])
    sys.exit(18)
assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
query, _, fields = sys.argv[1].partition("=")
rows = {"--query-gpu": state["gpus"], "--query-compute-apps": []}
for gpu in state["gpus"]:
    for pid in os.listdir(os.path.join(STATE, gpu["uuid"])):
        if os.path.exists(f"/proc/{pid}/cwd"):
            gpu["memory.used"] = gpu["memory.total"] * 9 // 10
            if state["in_container"] != "no ids":
                shown = int(pid) + 10**7 * bool(state["in_container"])
                rows["--query-compute-apps"].append({"gpu_uuid": gpu["uuid"], "pid": shown})
for row in rows[query]:
    print(*(row[field] for field in fields.split(",")), sep=", ")
"""
_OPENS_GPUS = """
def engine(pipe, run=engine):  # As in vLLM, only the engine opens them, and no import does.
    for gpu in os.environ.get("STAND_IN_GPUS", os.environ["CUDA_VISIBLE_DEVICES"]).split(","):
        Path({state!r}, gpu, str(os.getpid())).touch()
    run(pipe)
"""


class Gpus:
    """`Gpus(root, H100, H100)`: two GPUs, at 0000:1a:00.0 and 0000:1b:00.0."""

    def __init__(self, root, *models, driver="580.95.05", libraries="usr/lib/x86_64-linux-gnu"):
        self.root, self._state, self.libraries = root, root / "driver-state", root / libraries
        self.rows = [
            _IDLE
            | {"uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(index))}"}
            | {"pci.bus_id": f"0000{self.address(index).upper()}"}
            | model
            for index, model in enumerate(models)
        ]
        for index, row in enumerate(self.rows):
            for name, text in {"vendor": "0x10de", "class": "0x030200", "numa_node": "-1"}.items():
                put(self.pci(index) / name, f"{text}\n")
            (self._state / row["uuid"]).mkdir(parents=True)
        (root / "sys/bus/pci/drivers/nvidia").mkdir(parents=True)
        put(
            root / "proc/driver/nvidia/version",
            f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build  "
            "(builder@host)  Tue Sep 23 09:55:41 UTC 2025\nGCC version:  gcc version 13.3.0\n",
        )
        for name in ("libcuda.so", "libnvidia-ml.so", "libstdc++.so"):
            real = put(self.libraries / f"{name}.{driver}", "")
            (self.libraries / f"{name}.1").symlink_to(real.name)
        script = f"#!{sys.executable} -IS\nSTATE = {str(self._state)!r}\n{_NVIDIA_SMI}"
        put(root / "usr/bin/nvidia-smi", script).chmod(0o755)
        self.set()

    def address(self, index):
        return f"0000:{0x1A + index:02x}:00.0"

    def pci(self, index):
        return self.root / "sys/bus/pci/devices" / self.address(index)

    def uuids(self, *indices):
        return ",".join(self.rows[index]["uuid"] for index in indices)

    def set(self, *, error="", in_container=""):
        """Publish `rows`. In a container, the driver shows "no ids" of processes, or the "host's ids"."""
        namespace = self.root / "proc/self/ns/pid"
        namespace.parent.mkdir(parents=True, exist_ok=True)
        namespace.unlink(missing_ok=True)
        namespace.symlink_to("pid:[4026532201]" if in_container else "pid:[4026531836]")
        state = {"gpus": self.rows, "error": error, "in_container": in_container}
        put(self._state / "gpus.json", json.dumps(state))

    def change(self, index, fields):
        self.rows[index] |= fields
        self.set()

    def used_by(self, index, pid):
        Path(self._state, self.rows[index]["uuid"], str(pid)).touch()

    def serve_with(self, stand_in):
        """Make a stand-in vLLM compute on the GPUs that it is given, or on those in STAND_IN_GPUS."""
        stand_in.write_text(stand_in.read_text() + _OPENS_GPUS.format(state=str(self._state)))
