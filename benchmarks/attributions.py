"""Checks each attribution method on the sample models, by deleting what it ranks highest.

    python benchmarks/attributions.py

A cell is the mean fall in the predicted class's score, with the share of random deletions beaten.
"""

from pathlib import Path

import gradscope

SAMPLES = Path(__file__).parents[1] / "sample_models"
DATA = {
    "digits": ("lenet5", "data.npz", {}),
    "reviews": ("reviews", "data.csv", {}),
    "penguins": ("penguins", "data.csv", {"id": "bird", "baseline": "mean"}),
}
METHODS = ("integrated", "times-input", "smoothgrad", "gradient", "Grad-CAM")


def check(method, folder, data, options):
    files = SAMPLES / folder / "model.keras", SAMPLES / folder / data
    options = {"of": "class:predicted", "check": True, **options}
    if method != "Grad-CAM":
        return gradscope.input_gradients(*files, method=method, **options).records["check"]
    if folder == "lenet5":  # the others have no convolution
        return gradscope.intermediate(*files, gradcam=True, **options).records["check"]
    return None


if __name__ == "__main__":
    print("| method |", " | ".join(DATA), "|\n" + "|---" * (1 + len(DATA)) + "|")
    for method in METHODS:
        found = [check(method, *given) for given in DATA.values()]
        cells = [
            f"{c['deleted_change']:.2f} ({c['beaten']:.0%}{'' if c['better'] else ', no better'})"
            if c
            else ""
            for c in found
        ]
        print("|", " | ".join([method, *cells]), "|", flush=True)
        if method == METHODS[0]:
            random = [f"{c['random_change']:.2f}" for c in found]
    print("| at random |", " | ".join(random), "|")
