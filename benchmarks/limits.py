"""How long each input past a limit takes to be refused, and in how much memory: python -m benchmarks.limits

Each is read in a process of its own, whose start is counted. A compressed one stands for a gigabyte.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.data.oversized import CONFIGS, data_files

READ = """
import sys, time
from pathlib import Path
from trimtab.errors import InputError
path = Path(sys.argv[1])
try:
    if path.suffix == ".yaml":
        from trimtab.config.reading import read_config
        read_config(path)
    else:
        from types import SimpleNamespace
        from trimtab.data.records import Reader
        for _ in Reader({}).preferences([SimpleNamespace(name=path.name, path=path)]):
            pass
except InputError as error:
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(time.process_time(), int(peak) / 1e3, error)
"""
FLAT = {"flat.yaml": (lambda: "a: [" + "1," * 500_000 + "]", "more than 100,000 values")}


def main() -> None:
    print("| File | Its size, MB | CPU seconds | Peak memory, MB |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for name, (make, message) in (data_files(megabytes=1000) | CONFIGS | FLAT).items():
            path, content = Path(folder) / name, make()
            size = path.write_bytes(content.encode() if isinstance(content, str) else content)
            seconds, peak, error = subprocess.check_output([sys.executable, "-c", READ, path], text=True).split(" ", 2)
            assert message in error, error
            print(f"| {name} | {size / 1e6:.2f} | {float(seconds):.1f} | {float(peak):.0f} |", flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
