"""Three edited drafts of a story must give the score and the model that one draft gives.

    python benchmarks/drafts.py TEXT_FILE

The story is the file's first 100,000 characters, and the unseen text its next 20,000.
"""

import random
import sys
import tempfile
from pathlib import Path

from common import report_result

import tinygpt

EDITED_WORD_FRACTION = 0.03
STEP_COUNT = 200


def replace_random_words(text, seed):
    rng = random.Random(seed)
    words = text.split(" ")
    return " ".join(rng.choice(words) if rng.random() < EDITED_WORD_FRACTION else word for word in words)


text = Path(sys.argv[1]).read_text()
with tempfile.TemporaryDirectory() as directory:
    drafts = [text[:100_000]]
    unseen_file = Path(directory, "unseen.txt")
    for seed in (1, 2):
        drafts.append(replace_random_words(drafts[-1], seed))
    files = [Path(directory, f"draft{number}.txt") for number in (1, 2, 3)]
    for file, content in zip([*files, unseen_file], [*drafts, text[100_000:120_000]], strict=True):
        file.write_text(content)
    runs = [tinygpt.train(files[:count], out=Path(directory, str(count)), steps=STEP_COUNT) for count in (1, 3)]
    scores = {
        "reported": [run.bits_per_byte for run in runs],
        "on unseen text": [tinygpt.eval(run, unseen_file)["bits_per_byte"] for run in runs],
    }
for label, (single_score, triple_score) in scores.items():
    report_result(
        f"{label}: {triple_score:.3f} against {single_score:.3f} from one draft; difference",
        abs(triple_score / single_score - 1),
        at_most=0.05,
    )
