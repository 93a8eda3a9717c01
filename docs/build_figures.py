"""Write the images in docs/figures: python docs/build_figures.py [FILE NAME ...]."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
OUTPUT_DIRECTORY = ROOT / "docs" / "figures"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The page whose first plot is the image.
PAGES = {
    "borrowing.png": "docs/borrowing.md",
    "certificate.png": "docs/certificates.md",
    "rand_fit.png": "README.md",
}
# The example that writes the image, and its command-line argument.
EXAMPLES = {
    "engel_divergences.png": ("engel_divergences.py", OUTPUT_DIRECTORY),
    "engel_path.png": ("engel_temperature.py", OUTPUT_DIRECTORY),
    "orthodont_widths.png": ("orthodont_widths.py", OUTPUT_DIRECTORY),
    "rand_hie.png": ("rand_hie.py", OUTPUT_DIRECTORY / "rand_hie.png"),
}


def save_first_plot(page: Path, output_path: Path) -> None:
    """Execute the Python blocks of `page` until one creates a figure, and save that figure."""
    namespace = {"__name__": "__main__"}
    for block in PYTHON_BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(block, namespace)
        if plt.get_fignums():
            plt.savefig(output_path, dpi=100)
            plt.close("all")
            return
    raise ValueError(f"No Python block in {page} creates a figure.")


def main() -> None:
    file_names = [*PAGES, *EXAMPLES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file_names", nargs="*", choices=file_names, help="default: all")
    plt.switch_backend("agg")
    az.rcParams["plot.backend"] = "matplotlib"
    for name in parser.parse_args().file_names or file_names:
        if name in PAGES:
            save_first_plot(ROOT / PAGES[name], OUTPUT_DIRECTORY / name)
        else:
            script, argument = EXAMPLES[name]
            subprocess.run([sys.executable, ROOT / "examples" / script, argument], check=True)


if __name__ == "__main__":
    main()
