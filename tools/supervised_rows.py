"""Data for the SFT baseline: a labelled build's cases, with their true verdicts as `completion`.

python tools/supervised_rows.py data/photos/train.jsonl > data/photos/supervised.jsonl
"""

import argparse
import json
from itertools import permutations
from pathlib import Path

from pj.data.answers import final_answer

SCORES = (9, 5, 1)  # of r_c, r_p and r_pr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    for line in parser.parse_args().cases.read_text().splitlines():
        case = json.loads(line)
        claims = [f"{(final_answer(response) or '').capitalize()}." for response in case["responses"]]
        for order in permutations(range(3)):  # a row with a completion is never shuffled
            verdict = "\n".join(f"{claims[place]} <answer>{SCORES[place]}</answer>" for place in order)
            row = {"images": case["images"], "question": case["question"]}
            row["responses"] = [case["responses"][place] for place in order]
            print(json.dumps(row | {"completion": f"{claims[0]}</think>\n{verdict}"}))


if __name__ == "__main__":
    main()
