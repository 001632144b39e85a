"""Compiles the stand-in, and gives the environment that puts it beneath torch."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
ROOT = _HERE.parents[1]
# Beside the virtual environment. What is timed or compiled here must never reach a real run.
_HOME = Path(sys.prefix).parent
_PACKAGES = Path(sysconfig.get_path("purelib"))
_HEADERS = [
    _PACKAGES / "nvidia/cu13/include",
    _PACKAGES / "nvidia/nccl/include",
    _PACKAGES / "triton/backends/nvidia/include",  # Only this one has crt/.
]
_CALLERS = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")
# NVIDIA's own libraries would follow the pointers that these return.
_LEFT_OUT = ("cuGetProcAddress", "cuGetExportTable")


def _possible_calls():
    """All that torch imports, and the driver's whole API, which Triton and others look up."""
    libraries = [_PACKAGES / f"torch/lib/lib{name}.so" for name in _CALLERS]
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    calls = re.findall(r" ((?:cuda[A-Z]|cu[A-Z]|cublas|nccl[A-Z])\w+)", imports)
    calls += re.findall(r"\bcu[A-Z]\w+", (_HEADERS[0] / "cuda.h").read_text())
    return sorted({call for call in calls if not call.startswith(_LEFT_OUT)})


def build():
    """The library's folder, which is named after all that it is made from."""
    sources = sorted((_HERE / "native").iterdir())
    inputs = [*sources, Path(__file__), _HERE / "requirements.txt"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = _HOME / "libraries" / digest[:16]
    library = folder / _NAMES[0]
    if library.exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # Whatever native/ does not define succeeds and does nothing.
        defaults, output = Path(scratch, "defaults.c"), Path(scratch, "library")
        stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
        defaults.write_text("".join(map(stub.format, _possible_calls())))
        command = ["gcc", "-Wall", "-D_GNU_SOURCE", "-fPIC", "-shared", "-pthread", "-o", output]
        command += [f"-Wl,-soname,{_NAMES[0]},-Bsymbolic", *(f"-isystem{h}" for h in _HEADERS)]
        command += [*(path for path in sources if path.suffix == ".c"), defaults, "-ldl"]
        subprocess.run(command, check=True)
        for name in _NAMES[1:]:
            Path(scratch, name).symlink_to(_NAMES[0])
            Path(scratch, name).replace(folder / name)
        output.replace(library)
    return folder


def private_environment():
    """This checkout, on one thread a process, with caches that no real run reads."""
    return {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(_HOME / "cache"),
        "TRITON_CACHE_DIR": str(_HOME / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(_HOME / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def stand_in_environment():
    folder, environment = build(), private_environment()
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment | {
        "LD_PRELOAD": str(folder / _NAMES[0]),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, _HERE / "site"))),
    }
