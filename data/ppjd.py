"""Build triplets for training: a correct response, one that misreads the image, and one that also reasons badly.

python data/ppjd.py --source MMPR-v1.2 --endpoint URL --model NAME --exclude mllm-judge --out data/ppjd
python data/ppjd.py --source answers.jsonl --model Qwen/Qwen3-VL-8B-Instruct --out data/mine
python data/ppjd.py --source released_output.jsonl --out data/converted

Run the same command again to resume. docs/building.md has the layouts of a source, and the checks.
"""

import argparse
from pathlib import Path

from pj.builders.ppjd import PAPER_COUNT, build
from pj.runtime.settings import Count, HeldOutShare, Natural, Share, Temperature, flag_of
from pj.scripts.flags import add_model_flags, command


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # the defaults are build's
    )
    add = parser.add_argument
    add("--source", required=True, help="an MMPR v1.2 folder, or a file of rows")
    add("--out")
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    count = f"stop at this many triplets (default: {PAPER_COUNT} from MMPR, otherwise all)"
    add("--count", type=flag_of(Count), help=count)
    add("--exclude", nargs="+", action="extend", metavar="BENCH", help="leave out these benchmarks' images")
    add("--validation_share", type=flag_of(HeldOutShare), help="of the images (default: 0.05)")
    add("--max_edit", type=flag_of(Share), help="the share of its words in which r_p may differ (default: 0.35)")
    patience = "stop if this many rows fail for one reason before any passes (0: never)"
    add("--patience", type=flag_of(Natural), help=patience)
    add("--seed", type=flag_of(Natural))
    generator = parser.add_argument_group("the generator")
    generator.add_argument("--model", help="a folder, a hub name, or with --endpoint a model's name")
    generator.add_argument("--paraphrase_with", nargs="+", action="extend", metavar="MODEL[@URL]")
    generator.add_argument("--temperature", type=flag_of(Temperature), help="of the rewrites (default: 0.7)")
    add_model_flags(parser, generator)
    with command():
        build(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
