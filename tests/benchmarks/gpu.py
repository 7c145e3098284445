"""All that is worth running on a GPU, the most valuable first. It needs no network.

Each stage has its own process and under nine minutes. It writes each figure to FOLDER/STAGE.json as soon as it has it,
so running the command again skips what is done and goes on with the rest.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from platform import python_version

from tests.benchmarks.gpu_stages import ROOT, STAGES

SECONDS = 520


def read(file):
    return json.loads(file.read_text()) if file.exists() else {"done": False, "figures": {}, "errors": {}}


def machine():
    import torch

    found = {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", "python": python_version()}
    for package in ("torch", "triton", "ray"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def run_stage(name, file, tiny):
    """A figure that fails is recorded with its error, and is tried again the next time."""
    record = read(file) | {"errors": {}, "machine": machine(), "tiny": tiny}

    def save():
        file.with_suffix(".partial").write_text(json.dumps(record, indent=2))
        file.with_suffix(".partial").replace(file)

    for key, measure in STAGES[name](record["figures"], file.parent, tiny):
        if key not in record["figures"]:
            try:
                record["figures"][key] = measure()
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                record["errors"][key] = f"{type(error).__name__}: {error}"[-2000:]
            print(f"{key}: {json.dumps(record['figures'].get(key, 'failed'))}", flush=True)
            save()
    record["done"] = not record["errors"]
    save()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(STAGES), help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("gpu-figures"))
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, which also runs without a GPU")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(unknown)}")
    folder = options.folder.absolute()
    files = {name: folder / f"{name}{'-tiny' * options.tiny}.json" for name in options.stages}
    if options.here:
        return run_stage(*files.popitem(), options.tiny)
    if not options.tiny and machine()["device"] == "CPU":
        parser.error("PyTorch finds no GPU; `paceline doctor` says why")
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        print(f"\n== {name}{': done before' * read(file)['done']}", flush=True)
        if read(file)["done"]:
            continue
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            name,
            f"--folder={folder}",
            "--here",
            *["--tiny"] * options.tiny,
        ]
        with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as child:
            try:
                child.wait(SECONDS)
            except subprocess.TimeoutExpired:
                print(f"{name} is out of time")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
    if left := [name for name, file in files.items() if not read(file)["done"]]:
        sys.exit(f"Not done: {', '.join(left)}. See {folder}, and run the command again to go on")
    print(f"\nAll figures are in {folder}")


if __name__ == "__main__":
    main()
