"""What this machine has: its GPU, its packages, and the tools and headers for a build."""

import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

QUERY_TIMEOUT_S = 20
MIN_CMAKE = (3, 21)
MIN_NANOBIND = (2, 5)
SHOWN_PACKAGES = re.compile(
    r"accelerate|cupy.*|hypothesis|jax.*|ml.dtypes|nanobind|numpy|nvidia.(cuda.runtime|nvtx).*"
    r"|pillow|pytest(.timeout)?|tensorflow.*|torch(data|vision)?"
)
GPU_FIELDS = (
    "name,driver_version,memory.total,memory.used,utilization.gpu,compute_mode,"
    "pcie.link.gen.max,pcie.link.width.current"
)
# For a process of its own, since a broken driver can crash or hang.
START_DRIVER = "import ctypes; print('cuInit returned', ctypes.CDLL('libcuda.so.1').cuInit(0))"


class MissingError(Exception):
    """Lists all that must be installed before anything can run."""


@dataclass(frozen=True)
class Toolchain:
    cmake: str
    options: list[str]  # that tell CMake where everything is


def output_of(*command: str) -> str:
    """What a quick command prints, or why it did not run."""
    try:
        done = subprocess.run(
            command, input="", capture_output=True, text=True, timeout=QUERY_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).strip()


def is_installed(module: str) -> bool:
    """A mere folder of that name does not count."""
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None


def is_simulated() -> bool:
    """Whether the stand-in driver is preloaded."""
    return hasattr(ctypes.CDLL(None), "standin_reset")


def find_toolchain() -> Toolchain:
    """Looks among this interpreter's packages, then in the system. Raises MissingError."""
    cmake = next((each for each in _programs("cmake") if _is_new_cmake(each)), None)
    ninja, make = (next(_programs(name), None) for name in ("ninja", "make"))
    nanobind = _nanobind()
    cuda = _cuda_headers("cuda_runtime", "cudaTypedefs.h")
    nvtx = _cuda_headers("nvtx", "nvtx3/nvToolsExt.h")
    dlpack = _dlpack_header()
    from_pip = {
        "numpy": is_installed("numpy"),
        f"cmake>={_dotted(MIN_CMAKE)}": cmake,
        "ninja": ninja or make,
        f"nanobind>={_dotted(MIN_NANOBIND)}": nanobind,
        "nvidia-cuda-runtime-cu12": cuda,
        "nvidia-nvtx-cu12": nvtx,
        "apache-tvm-ffi": dlpack,
    }
    from_system = {
        "a C++20 compiler (Debian's g++), or its name in CXX": _has_compiler(),
        "Python's headers (Debian's python3-dev)": Path(
            sysconfig.get_path("include"), "Python.h"
        ).exists(),
    }
    problems = [name for name, found in from_system.items() if not found]
    if problem := _driver_problem():
        problems.insert(0, f"an NVIDIA GPU whose driver starts ({problem})")
    if packages := [name for name, found in from_pip.items() if not found]:
        problems.append(f"Python packages. {how_to_install(packages)}")
    if problems:
        raise MissingError("\n- ".join([f"nothing was run. {sys.executable} lacks:", *problems]))
    assert cmake
    variables = {
        "CMAKE_MAKE_PROGRAM": ninja or make,
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind,
        "FOREBAY_CUDA_INCLUDE_DIR": cuda,
        "FOREBAY_NVTX_INCLUDE_DIR": nvtx,
        "dlpack_header": dlpack,
    }
    options = [f"-D{name}={value}" for name, value in variables.items()]
    return Toolchain(cmake, ["-G", "Ninja" if ninja else "Unix Makefiles", *options])


def how_to_install(packages: Iterable[str]) -> str:
    version = sysconfig.get_python_version()
    return (
        "Without a network, run this on a connected machine of the same architecture:\n"
        f"    pip install --target carried --python-version {version} --only-binary :all: "
        f"{shlex.join(packages)}\n"
        "  Then bring the folder along, and run `PYTHONPATH=carried make gpu-report`."
    )


def describe(checkout: Path, toolchain: Toolchain) -> list[str]:
    """Enough to place a failed build. The doctor says more."""
    versions: dict[str, str] = {}
    for each in importlib.metadata.distributions():
        if SHOWN_PACKAGES.fullmatch(name := str(each.name).lower()):
            versions.setdefault(name, each.version)  # the first on the path is the one imported
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    commit = "unknown"
    if shutil.which("git") and (checkout / ".git").exists():
        commit = output_of("git", "-C", str(checkout), "describe", "--always", "--dirty")
    gpus = "nvidia-smi is not installed"
    if shutil.which("nvidia-smi"):
        gpus = output_of("nvidia-smi", f"--query-gpu={GPU_FIELDS}", "--format=csv")
    return [
        f"commit {commit}",
        gpus,
        f"{processor[1] if processor else platform.machine()}, {cpus()} CPUs, "
        f"{memory / 2**30:.0f} GiB, load {os.getloadavg()[0]:.1f}",
        f"{platform.platform()}, Python {platform.python_version()}",
        output_of(*_compiler(), "--version").partition("\n")[0],
        output_of(toolchain.cmake, "--version").partition("\n")[0],
        *(f"{name} {version}" for name, version in sorted(versions.items())),
    ]


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def _driver_problem() -> str | None:
    answer = output_of(sys.executable, "-c", START_DRIVER)
    return None if "cuInit returned 0" in answer else answer.rpartition("\n")[2] or "it crashed"


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _has_compiler() -> bool:
    options = "-std=c++20", "-E", "-dM", "-include", "version", "-x", "c++", "-"
    return "#define __cpp_lib_span" in output_of(*_compiler(), *options)


def _in_packages(*paths: str) -> Iterator[Path]:
    candidates = (Path(folder, path).absolute() for folder in sys.path for path in paths)
    return filter(Path.is_file, candidates)


def _programs(name: str) -> Iterator[str]:
    """A folder that was carried here may have lost its permissions, or name another Python."""
    beside_python = Path(sys.executable).with_name(name)
    found = [*_in_packages(f"{name}/data/bin/{name}", f"bin/{name}"), beside_python, name]
    for program in filter(None, map(shutil.which, map(str, found))):
        if re.match(r"(\D+ )?\d+\.\d+", output_of(program, "--version").partition("\n")[0]):
            yield program


def _is_new_cmake(program: str) -> bool:
    return _version_in(output_of(program, "--version")) >= MIN_CMAKE


def _nanobind() -> Path | None:
    config = next(_in_packages("nanobind/cmake/nanobind-config.cmake"), None)
    if config and _version_in(importlib.metadata.version("nanobind")) >= MIN_NANOBIND:
        return config.parent
    return None


def _cuda_headers(wheel_folder: str, header: str) -> Path | None:
    """The folder that holds a header, in one of NVIDIA's wheels or in a toolkit."""
    roots = [Path(each, "nvidia", name) for each in sys.path for name in (wheel_folder, "cu13")]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    roots += map(Path, ("/usr/local/cuda", "/opt/cuda", "/usr"))
    folders = (root.absolute() / "include" for root in roots)
    return next((folder for folder in folders if (folder / header).is_file()), None)


def _dlpack_header() -> Path | None:
    """Older releases of torch have a copy from before DLPack 1.0."""
    copies = _in_packages("torch/include/ATen/dlpack.h", "tvm_ffi/include/dlpack/dlpack.h")
    return next((each for each in copies if b"DLManagedTensorVersioned" in each.read_bytes()), None)


def _version_in(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
