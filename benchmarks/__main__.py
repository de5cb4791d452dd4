"""Run benchmarks, and print the tables of docs/benchmarks.md. It needs Linux."""

import argparse
import itertools
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import (
    augmentation,
    bucket,
    chart,
    cold,
    conversion,
    failures,
    gpu,
    loading,
    nnunet,
    nnunet_training,
    own_code,
    page,
    patches,
    pictures,
    soak,
)
from benchmarks.harness import Bench, BenchmarkError

USUAL = {
    "augmentation": augmentation.speed,
    "pictures": pictures.speed,
    "nnunet": nnunet.cpu_time,
    "loading": loading.speed,
    "patches": patches.speed,
    "transform": own_code.transform,
    "unedited": own_code.unedited,
    "failures": failures.outcomes,
    "cold": cold.first_epoch,
    "bucket": bucket.first_epoch,
    "compression": patches.compression,
    "conversion": conversion.speed,
}
SLOW = {"nnunet-quality": nnunet_training.quality, "soak": soak.soak}
ON_A_DEVICE = {"gpu-training": gpu.training, "gpu-copies": gpu.copies, "gpu-quality": gpu.quality}
BENCHMARKS = USUAL | SLOW | ON_A_DEVICE


def parse_arguments():
    questions = [f"  {name:16}{page.question(one)}" for name, one in BENCHMARKS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["benchmarks:", *questions]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="default: all but the slow ones and the GPU's")
    add("--seconds", type=float, default=3, help="of the shortest timings (default: %(default)s)")
    add("--repeats", type=int, default=3, help="of each timing (default: %(default)s)")
    add("--scale", type=float, default=1, help="of the work; 0.001 only shows that it runs")
    add("--rows", type=int, help="stop each table after so many rows")
    add("--no-peers", action="store_true", help="leave out the other libraries, except PyTorch")
    add("--device", default="cuda", help="for the GPU's benchmarks (default: %(default)s)")
    add("--hippocampus", type=Path, metavar="FOLDER", help="with real imagesTr and labelsTr")
    add("--folder", type=Path, default=page.ROOT / "build", help="for 20 GB of temporary data")
    add("--write", action="store_true", help="put the tables in the page, and redraw the chart")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {min(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    if options.write and (options.scale != 1 or options.rows or options.no_peers):
        parser.error("--write needs whole tables. Leave out --scale, --rows and --no-peers.")
    if options.hippocampus and not (options.hippocampus / "labelsTr").is_dir():
        parser.error(f"--hippocampus {options.hippocampus} has no folder labelsTr.")
    return options


def run(name, options, data):
    bench = Bench(
        data=data,
        seconds=options.seconds,
        repeats=options.repeats,
        scale=options.scale,
        with_peers=not options.no_peers,
        device=options.device if name in ON_A_DEVICE else None,
        hippocampus=options.hippocampus and options.hippocampus.resolve(),
    )
    rows = list(itertools.islice(BENCHMARKS[name](bench), options.rows))
    result = page.table(rows) + "\n" + page.caption(name, bench, rows)
    print(f"## {page.question(BENCHMARKS[name])}\n\n{result}", flush=True)
    if options.write:
        page.PATH.write_text(page.with_result(page.PATH.read_text("utf-8"), name, result), "utf-8")
        if name in chart.SOURCES:
            chart.draw(page.PATH.read_text("utf-8"), chart.PATH)


def main():
    options, failed = parse_arguments(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmarks-", dir=options.folder.resolve()) as data:
        for name in options.names or USUAL:
            start = time.perf_counter()
            try:
                run(name, options, Path(data))
            except BenchmarkError as error:
                print(f"error: {name}: {error}", file=sys.stderr)
                failed.append(name)
            except Exception:  # The others take long, and can still run.
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
