import shlex
import shutil
import sys

from dyko.cli import options
from dyko.workflows.demo import DEFAULT_OUTPUT_DIRECTORY

HELP_ORDER = 10


def demo(
    output: options.OutputDirectory = DEFAULT_OUTPUT_DIRECTORY,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Run the whole pipeline on small synthetic slides."""
    from dyko.workflows.demo import demo

    result = demo(output, device=device, overwrite=overwrite)
    print(result.slides.loc[:, :"seen_in_training"].to_string(index=False, float_format="{:.3f}".format))
    print(f"\nOpen {result.page} in a browser to see the evidence.")
    # `make demo` runs the command from a virtual environment that is not on PATH.
    program = "dyko" if shutil.which("dyko") else sys.argv[0]
    arguments = [
        *(output / "features", "--slides", output / "slides", "--labels", output / "training.csv"),
        *("--concepts", output / "bank.dyko", "-o", output / "review"),
    ]
    print("To label, mark and retrain in the browser, run:")
    print(f"  {shlex.join(map(str, [program, 'review', *arguments]))}")
