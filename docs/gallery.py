"""Draws every picture of the docs again from the demo: python docs/gallery.py [DATABASE].

A DATABASE that already holds the demo study saves measuring it. It is copied, and stays as it is.
"""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from PIL import Image

from bbp.analyse import figure
from bbp.inputs.checkpoints.sources import demo_folder
from bbp.inputs.data.demo_text import held_out

ROOT = Path(__file__).resolve().parents[1]
TEXT = ["--length", "128", "--text"]
NAMES = ("attention", "mlp", "span:2", "span:3", "span:4", "repeat", "swap", "keep-first", "mean")
OTHERS = [flag for name in NAMES for flag in ("--intervention", name)]
ROUNDED = ["--intervention", "quantize:4"]


def bbp(folder: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "bbp", *map(str, arguments), "--db", str(folder / "bbp.db")]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def keep(picture: Path, target: Path) -> None:
    """With a palette, which keeps the repository small."""
    with Image.open(picture) as image:
        image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
            target, optimize=True
        )


def write_task(path: Path) -> Path:
    """A task that the demo can learn: to tell the next word from three shuffles of its letters."""
    words, generator = held_out("demo-general").split(), random.Random(0)
    with path.open("w") as file:
        for place in [x for x in range(8, len(words)) if len(set(words[x])) == len(words[x]) == 5][::5][:200]:
            choices = [words[place], *("".join(generator.sample(words[place], 5)) for _ in range(3))]
            print(json.dumps({"context": " ".join(words[place - 8 : place]), "choices": choices, "gold": 0}), file=file)
    return path


def write_answers(path: Path) -> Path:
    """Lines of prose, each as a prompt and a completion that ends the line."""
    lines = [line for line in held_out("demo-general").splitlines() if len(line) > 60][:200]
    path.write_text("".join(json.dumps({"prompt": x[:40], "completion": f"{x[40:]}\n"}) + "\n" for x in lines))
    return path


def draw_headline(db: Path, target: Path) -> None:
    """The README's figure, in words that need no glossary."""
    drawn = figure("profiles", db=db, trajectory="pythia-160m-published", typical=True, paper=True, width=5.5)
    [axes] = drawn.axes
    axes.set(xlabel="The block that is skipped", ylabel="Predictions that change (%)")
    axes.set_title(
        "Pythia-160M depends most on block 3, both early and late in training", loc="left", weight="bold", size=8
    )
    drawn.savefig(target, dpi=220, bbox_inches="tight")


def main(folder: Path) -> None:
    demo = folder / "demo"
    last = ["demo:1", "--match", "step400"]
    bbp(folder, "eval", "--study", "demo")
    bbp(folder, "eval", *last, "--trajectory", "demo", "--run", 1, *TEXT, "general=demo-general", *OTHERS)
    bbp(folder, "prune", demo_folder(1) / "step400", "--drop", 4, "--trajectory", "demo-pruned", *TEXT, "demo-general")
    with closing(sqlite3.connect(folder / "bbp.db")) as db, db:  # so that the pruned model is marked as the demo too
        db.execute("UPDATE trajectories SET note = (SELECT note FROM trajectories WHERE name = 'demo')")
    bbp(folder, "figure", "all", "--typical", "--trajectory", "demo", "--out", demo)
    bbp(folder, "figure", "affine", "--trajectory", "demo", "--run", 1, "--domain", "general", "--out", demo)
    for name in ("sublayers", "interventions", "why", "ranges"):
        bbp(folder, "figure", name, "--run", 1, "--domain", "general", "--out", demo)
    bbp(folder, "eval", "demo:1", "--trajectory", "demo", "--run", 1, *TEXT, "general=demo-general", *ROUNDED)
    bbp(folder, "figure", "quantize", "--out", demo)
    bbp(folder, "figure", "prune", "--out", demo)
    bbp(folder, "eval", "demo:1", "--trajectory", "demo", "--run", 1, "--task", write_task(folder / "spelling.jsonl"))
    bbp(folder, "figure", "accuracy", "--out", demo)
    answers = ["--text", write_answers(folder / "lines.jsonl"), "--answers-only"]
    bbp(folder, "eval", *last, "--trajectory", "demo", "--run", 1, *answers)
    bbp(folder, "figure", "writing", "--out", demo)
    subprocess.run([sys.executable, ROOT / "docs/recipes.py", folder / "bbp.db"], check=True)
    bbp(folder, "diff", "baseline", "faulty", "--out", demo / "diff.png")
    bbp(folder, "figure", "timeline", "--trajectory", "baseline", "--trajectory", "faulty", "--out", demo)
    bbp(folder, "import", "--example")
    draw_headline(folder / "bbp.db", folder / "headline.png")
    keep(folder / "headline.png", ROOT / "figures/published-profiles.png")
    for old in (ROOT / "docs/gallery").glob("*.png"):
        old.unlink()
    for picture in demo.glob("*.png"):
        keep(picture, ROOT / "docs/gallery" / picture.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        if sys.argv[1:]:
            shutil.copy(sys.argv[1], Path(temporary) / "bbp.db")
        main(Path(temporary))
